//! The constants, types, fields and functions of a header.

use crate::names::Lines;

/// Constants that a release is meant to change.
const VERSIONS: [&str; 3] = ["_VERSION_MINOR ", "_VERSION_PATCH ", "_ABI_MINOR "];

fn without_comments(header: &str) -> String {
    let mut parts = header.split("/*");
    let start = parts.next().unwrap_or_default();
    let rest = parts.map(|part| part.split_once("*/").map_or(part, |(_, code)| code));
    let code = String::from_iter([start].into_iter().chain(rest));
    String::from_iter(
        code.lines()
            .flat_map(|line| [line.split("//").next().unwrap(), "\n"]),
    )
}

fn tidy(code: &str) -> String {
    Vec::from_iter(code.split_whitespace())
        .join(" ")
        .replace("( ", "(")
}

/// For a header that cbindgen wrote. A field's line has its place, and a struct that does not start
/// with its size has a line with its number of fields.
pub fn list(header: &str) -> Lines {
    let (mut lines, mut code) = (Lines::new(), String::new());
    for line in without_comments(header).replace("\\\n", " ").lines() {
        match line.strip_prefix("#define ") {
            Some(rest) if VERSIONS.iter().any(|name| rest.contains(name)) => {}
            Some(rest) => {
                let name = rest.split(' ').next().unwrap();
                // Of a macro with parameters, only they count.
                let end = rest.find(')').filter(|_| name.contains('('));
                lines.insert(format!(
                    "#define {}",
                    tidy(&rest[..end.map_or(rest.len(), |at| at + 1)])
                ));
            }
            None if line.starts_with(['#'])
                || line.starts_with("extern \"C\"")
                || line.trim() == "}" => {}
            None => code += line,
        }
    }
    let mut rest = code.as_str();
    while let Some(end) = rest.find([';', '{']) {
        let (start, after) = (tidy(&rest[..end]), &rest[end + 1..]);
        if rest[end..].starts_with(';') {
            lines.insert(start);
            rest = after;
            continue;
        }
        let (body, after) = after.split_once('}').unwrap();
        let fields = Vec::from_iter(body.split(';').map(tidy).filter(|field| !field.is_empty()));
        if fields[0] != "uint64_t size" {
            lines.insert(format!("{start} has {} fields", fields.len()));
        }
        lines.extend(
            fields
                .iter()
                .enumerate()
                .map(|(place, field)| format!("{start}, field {place}: {field}")),
        );
        rest = after.split_once(';').unwrap().1;
    }
    lines
}

/// For a hand-written header: each public function up to its parameters' end.
pub fn inline_calls(header: &str) -> Lines {
    let code = without_comments(header).replace(",\n", ",");
    let public = code.split("private:").next().unwrap();
    let starts = [
        "static inline ",
        "inline ",
        "occa_halo(",
        "occa::memory ",
        "void ",
        "memlane_halo_t *get",
    ];
    let definitions = (public.lines().map(str::trim))
        .filter(|line| !line.ends_with(';') && starts.iter().any(|start| line.starts_with(start)));
    definitions
        .map(|line| tidy(line.split('{').next().unwrap()))
        .collect()
}

#[test]
fn only_a_struct_that_starts_with_its_size_may_grow_and_only_at_its_end() {
    let keeps = |old: &str, new: &str| {
        let [old, new] =
            [old, new].map(|fields| list(&format!("typedef struct s {{ {fields} }} s;")));
        old.is_subset(&new)
    };
    assert!(keeps(
        "uint64_t size; int a;",
        "uint64_t size; /* ; */ int a; int b;"
    ));
    assert!(!keeps(
        "uint64_t size; int a;",
        "uint64_t size; int b; int a;"
    ));
    assert!(!keeps("uint64_t size; int a;", "uint64_t size; long a;"));
    assert!(!keeps("int a;", "int a; int b;"));
}
