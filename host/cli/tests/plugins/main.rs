//! Plugins as their authors and users meet them: through the command of an installed tree.

mod card;
mod check;
mod doctor;
mod loading;
mod sdk;
mod site;
mod tag_offload;
mod text;
