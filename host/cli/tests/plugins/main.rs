//! Plugins as their authors and users see them: through the command of an installed tree.

mod check;
mod doctor;
mod fabrics;
mod loading;
mod nic;
mod sdk;
mod site;
mod tag_offload;
mod text;
mod xpmem;
