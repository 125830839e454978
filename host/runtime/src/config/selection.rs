//! A list of names that allows them or, after a `^`, excludes them.

/// What UCX calls the same thing.
const UCX_NAMES: [(&str, &str); 1] = [("sm", "shm")];

#[derive(Clone, Debug, Default)]
pub(crate) struct Selection {
    /// Empty allows everything.
    pub(crate) allowed: Vec<String>,
    pub(crate) excluded: Vec<String>,
}

impl Selection {
    /// Takes a normalised list. As in UCX, a `^` covers the rest of the list.
    pub(super) fn parse(list: &str) -> Self {
        let mut this = Self::default();
        let mut excluding = false;
        for item in list.to_ascii_lowercase().split(',') {
            excluding |= item.starts_with('^');
            let name = item.trim_start_matches('^');
            let name = UCX_NAMES
                .iter()
                .find(|row| row.0 == name)
                .map_or(name, |row| row.1);
            match name {
                "" => {}
                _ if excluding => this.excluded.push(name.into()),
                _ => this.allowed.push(name.into()),
            }
        }
        this
    }

    /// Whether something that goes by all of `names` may be used.
    pub(crate) fn allows(&self, names: &[&str]) -> bool {
        let listed = |list: &[String]| list.iter().any(|i| i == "all" || names.contains(&&**i));
        (self.allowed.is_empty() || listed(&self.allowed)) && !listed(&self.excluded)
    }

    /// Every name that must exist.
    pub(crate) fn names(&self) -> impl Iterator<Item = &str> {
        let names = self.allowed.iter().chain(&self.excluded);
        names.map(String::as_str).filter(|&name| name != "all")
    }
}
