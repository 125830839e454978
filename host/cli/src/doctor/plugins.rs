//! Findings on each plugin that was found.

use memlane::{Context, PluginState};

use super::Findings;

/// Messages read as a cause, then a semicolon and the remedy if they know one.
fn cause_and_remedy<'a>(message: &'a str, otherwise: &'a str) -> (&'a str, &'a str) {
    message.rsplit_once("; ").unwrap_or((message, otherwise))
}

pub fn check(context: &Context, findings: &mut Findings) {
    for plugin in context.plugins() {
        let (name, reason) = (&plugin.name, plugin.reason.as_str());
        let check = &format!("plugin {name}");
        let place =
            (plugin.path.as_ref()).map_or("this program".into(), |path| path.display().to_string());
        let keep_out = format!("or keep it out with MEMLANE_PLUGINS=^{name}");
        match plugin.state {
            PluginState::Rejected => {
                let reinstall = format!("reinstall it and its vendor library, {keep_out}");
                let (cause, remedy) = cause_and_remedy(reason, &reinstall);
                findings.problem(check, &format!("{place} is rejected: {cause}"), remedy);
            }
            PluginState::Skipped if plugin.has_driver => {
                let give = format!("if this machine has such a device, load its kernel module and give this job access to it, {keep_out}");
                let (cause, remedy) = cause_and_remedy(reason, &give);
                findings.warn(check, &format!("its driver is installed, but unusable: {cause}"), remedy);
            }
            PluginState::Skipped => findings.ok(check, &format!("skipped: {reason}")),
            _ if reason.is_empty() => findings.ok(check, &format!("loaded from {place}")),
            _ => findings.warn(
                check,
                &format!("loaded, but {reason}"),
                "leave MEMLANE_TRIAL on, mount /proc, and allow child processes to run from anonymous files",
            ),
        }
        for (_, limitation) in context
            .plugin_facts(name)
            .iter()
            .filter(|fact| fact.0 == "limitation")
        {
            let (cause, remedy) =
                cause_and_remedy(limitation, "install a newer driver or vendor library");
            findings.warn(check, cause, remedy);
        }
    }
}
