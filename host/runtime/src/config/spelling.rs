//! Finds the name that a user meant.

/// `; did you mean `NAME`?` with the nearest of `names`, or nothing if there are none.
pub(crate) fn suggestion<S: AsRef<str>>(given: &str, names: impl IntoIterator<Item = S>) -> String {
    // The comparison is quadratic, and no valid name is longer than this.
    let given: String = given.to_lowercase().chars().take(160).collect();
    (names.into_iter())
        .min_by_key(|name| strsim::osa_distance(&given, &name.as_ref().to_lowercase()))
        .map_or_else(String::new, |name| {
            format!("; did you mean `{}`?", name.as_ref())
        })
}
