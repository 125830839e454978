//! The public items of the two crates, from rustdoc's JSON. What is hidden from the documentation or
//! behind the feature `unstable` is not among them, and a type of any other crate is refused.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;
use std::{env, fs};

use serde_json::Value;

use crate::names::Lines;
use crate::{source, stdout};

const CRATES: [&str; 2] = ["memlane", "memlane-plugin-api"];
const STANDARD: [&str; 3] = ["core", "alloc", "std"];
/// Traits that come and go with the compiler.
const IGNORED: [&str; 6] = [
    "Freeze",
    "UnsafeUnpin",
    "StructuralPartialEq",
    "Unpin",
    "UnwindSafe",
    "RefUnwindSafe",
];

pub fn list() -> Lines {
    // Only rustdoc gets this variable, since build scripts would rebuild everything for it.
    let rustdoc = Path::new(env!("CARGO_TARGET_TMPDIR")).join("rustdoc-json");
    let script = "#!/bin/sh\nRUSTC_BOOTSTRAP=1 exec rustdoc -Z unstable-options --output-format json \"$@\"\n";
    if !fs::read_to_string(&rustdoc).is_ok_and(|old| old == script) {
        // Another process writes it, so that no thread's child inherits it open for writing.
        stdout(
            Command::new("sh")
                .args(["-c", "printf %s \"$1\" >\"$0\""])
                .arg(&rustdoc)
                .arg(script),
        );
        fs::set_permissions(&rustdoc, fs::Permissions::from_mode(0o755)).unwrap();
    }
    let cargo = |words: &str| {
        let mut cargo = Command::new(env!("CARGO"));
        let is_a_tests =
            |name: &str| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_");
        for (name, _) in env::vars().filter(|(name, _)| is_a_tests(name)) {
            cargo.env_remove(name);
        }
        stdout(
            cargo
                .args(words.split(' '))
                .current_dir(source(""))
                .env("RUSTDOC", &rustdoc),
        )
    };
    cargo(&format!(
        "doc --no-deps --no-default-features -p {}",
        CRATES.join(" -p ")
    ));
    let metadata: Value =
        serde_json::from_str(&cargo("metadata --format-version 1 --no-deps")).unwrap();

    let mut lines = Lines::new();
    for package in CRATES {
        let name = package.replace('-', "_");
        let file = Path::new(text(&metadata["target_directory"])).join(format!("doc/{name}.json"));
        let json = serde_json::from_slice(&fs::read(file).unwrap()).unwrap();
        let docs = Docs(&json);
        docs.item(docs.get(&json["root"]), &name, &mut lines);
        let manifest = each(&metadata["packages"])
            .find(|known| known["name"] == package)
            .unwrap();
        let features = manifest["features"].as_object().unwrap().keys();
        lines.extend(features.map(|feature| format!("{name} feature {feature}")));
    }
    lines
}

fn each(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn joined(list: &Value, between: &str, show: impl Fn(&Value) -> String) -> String {
    Vec::from_iter(each(list).map(show)).join(between)
}

fn word<'a>(flag: &Value, word: &'a str) -> &'a str {
    if *flag == true { word } else { "" }
}

/// Nothing, if `middle` is empty.
fn around(before: &str, middle: String, after: &str) -> String {
    if middle.is_empty() {
        middle
    } else {
        format!("{before}{middle}{after}")
    }
}

/// The name and the contents of an enum's value.
fn variant(value: &Value) -> (&str, &Value) {
    match value.as_object().and_then(|object| object.iter().next()) {
        Some((name, contents)) => (name, contents),
        None => (text(value), &Value::Null),
    }
}

struct Docs<'a>(&'a Value);

impl Docs<'_> {
    /// Null for what is private, hidden or foreign.
    fn get(&self, id: &Value) -> &Value {
        &self.0["index"][id.to_string()]
    }

    fn item(&self, item: &Value, path: &str, lines: &mut Lines) {
        let (kind, inner) = variant(&item["inner"]);
        let generics = self.generics(&inner["generics"]);
        let is_open = item["attrs"].to_string().contains("non_exhaustive");
        let mut members = Vec::new();
        let rest = match kind {
            "module" | "trait" => {
                members.extend(each(&inner["items"]));
                let needed = members
                    .iter()
                    .map(|id| self.get(id))
                    .filter(|member| is_required(member));
                let needed = Vec::from_iter(needed.map(|member| text(&member["name"]))).join(", ");
                let needed = if kind == "trait" {
                    around(" needs ", needed, "")
                } else {
                    String::new()
                };
                let bounds = around(": ", self.bounds(&inner["bounds"]), "");
                format!(
                    "{generics}{}{bounds}{needed}",
                    word(&inner["is_unsafe"], " unsafe")
                )
            }
            "use" => {
                let target = self.get(&inner["id"]);
                if !target.is_null() {
                    return self.item(target, path, lines);
                }
                self.named(inner)
            }
            "struct" | "enum" | "variant" => {
                let (shape, parts) = variant(&inner["kind"]);
                members.extend(each(match shape {
                    "plain" | "struct" => &parts["fields"],
                    "tuple" => parts,
                    _ => &inner["variants"],
                }));
                let names = Vec::from_iter(members.iter().map(|id| text(&self.get(id)["name"])));
                // Anyone can write out all parts of a closed type, so it can never gain one.
                let is_closed = !is_open
                    && parts["has_stripped_fields"] != true
                    && !names.contains(&"")
                    && names.first() != Some(&"size");
                generics
                    + &if is_closed {
                        format!(" {{{}}}", names.join(", "))
                    } else {
                        String::new()
                    }
            }
            "function" => {
                let header = &inner["header"];
                if header["is_const"] == true {
                    lines.insert(format!("{path} is const"));
                }
                format!("{generics}{}", self.signature(inner))
            }
            "struct_field" => format!(": {}", self.kind(inner)),
            "constant" | "assoc_const" | "type_alias" => {
                format!("{generics}: {}", self.kind(&inner["type"]))
            }
            "assoc_type" => around(": ", self.bounds(&inner["bounds"]), ""),
            "macro" => String::new(),
            _ => panic!("{path} is of an unknown kind, {kind}"),
        };
        lines.insert(
            format!("{path} {kind} {}", rest.trim_start_matches([':', ' ']))
                .trim_end()
                .into(),
        );

        for block in each(&inner["impls"]).map(|id| &self.get(id)["inner"]["impl"]) {
            let implemented = &block["trait"];
            if implemented.is_null() {
                members.extend(each(&block["items"]));
            } else if block["blanket_impl"].is_null()
                && block["is_negative"] != true
                && !IGNORED
                    .iter()
                    .any(|name| text(&implemented["path"]).rsplit("::").next() == Some(name))
            {
                lines.insert(format!(
                    "{path} impl {} for {}",
                    self.named(implemented),
                    self.kind(&block["for"])
                ));
            }
        }
        for block in each(&inner["implementations"]).map(|id| &self.get(id)["inner"]["impl"]) {
            lines.insert(format!("{path} impl for {}", self.kind(&block["for"])));
        }
        for member in members
            .into_iter()
            .map(|id| self.get(id))
            .filter(|member| !member.is_null())
        {
            let reexport = &member["inner"]["use"];
            let path = match reexport["is_glob"].as_bool() {
                Some(true) => path.into(),
                Some(false) => format!("{path}::{}", text(&reexport["name"])),
                None => format!("{path}::{}", text(&member["name"])),
            };
            self.item(member, &path, lines);
        }
    }

    /// A type or a trait by its last name, so that it may move between private modules.
    fn named(&self, path: &Value) -> String {
        let full = Vec::from_iter(each(&self.0["paths"][path["id"].to_string()]["path"]).map(text));
        let is_ours =
            |name: &&str| STANDARD.contains(name) || CRATES.contains(&&*name.replace('_', "-"));
        assert!(
            full.first().is_none_or(is_ours),
            "the API has a third party's {}",
            full.join("::")
        );
        let name = full
            .last()
            .copied()
            .or(text(&path["path"]).rsplit("::").next());
        let arguments = match variant(&path["args"]) {
            ("parenthesized", call) => {
                let inputs = joined(&call["inputs"], ", ", |input| self.kind(input));
                format!(
                    "({inputs}){}",
                    around(" -> ", self.kind(&call["output"]), "")
                )
            }
            (_, angled) => {
                let arguments = joined(&angled["args"], ", ", |argument| match variant(argument) {
                    ("type", kind) => self.kind(kind),
                    ("const", constant) => text(&constant["expr"]).into(),
                    (_, lifetime) => text(lifetime).into(),
                });
                let constraints = joined(&angled["constraints"], ", ", |constraint| {
                    let kind = self.kind(&constraint["binding"]["equality"]["type"]);
                    format!("{} = {kind}", text(&constraint["name"]))
                });
                around("<", arguments + &constraints, ">")
            }
        };
        format!("{}{arguments}", name.unwrap())
    }

    fn kind(&self, kind: &Value) -> String {
        let (form, inner) = variant(kind);
        let target = || self.kind(&inner["type"]);
        match form {
            "" => String::new(),
            "generic" | "primitive" => text(inner).into(),
            "resolved_path" => self.named(inner),
            "tuple" => format!("({})", joined(inner, ", ", |part| self.kind(part))),
            "slice" => format!("[{}]", self.kind(inner)),
            "array" => format!("[{}; {}]", target(), text(&inner["len"])),
            "impl_trait" => format!("impl {}", self.bounds(inner)),
            "dyn_trait" => format!(
                "dyn {}",
                joined(&inner["traits"], " + ", |one| self.named(&one["trait"]))
            ),
            "raw_pointer" => format!("*{}{}", word(&inner["is_mutable"], "mut "), target()),
            "borrowed_ref" => {
                let lifetime = around("", text(&inner["lifetime"]).into(), " ");
                format!(
                    "&{lifetime}{}{}",
                    word(&inner["is_mutable"], "mut "),
                    target()
                )
            }
            "function_pointer" => format!("fn{}", self.signature(inner)),
            "qualified_path" => format!(
                "{}::{}",
                self.kind(&inner["self_type"]),
                text(&inner["name"])
            ),
            _ => panic!("an unknown form of type: {kind}"),
        }
    }

    fn signature(&self, function: &Value) -> String {
        let inputs = joined(&function["sig"]["inputs"], ", ", |input| {
            self.kind(&input[1])
        });
        let output = around(" -> ", self.kind(&function["sig"]["output"]), "");
        format!(
            "({inputs}){output}{}",
            word(&function["header"]["is_unsafe"], " unsafe")
        )
    }

    fn bounds(&self, bounds: &Value) -> String {
        joined(bounds, " + ", |bound| match variant(bound) {
            ("trait_bound", bound) => self.named(&bound["trait"]),
            (_, lifetime) => text(lifetime).into(),
        })
    }

    fn generics(&self, generics: &Value) -> String {
        let written =
            each(&generics["params"]).filter(|one| one["kind"]["type"]["is_synthetic"] != true);
        let parameters = written.map(|one| {
            text(&one["name"]).to_owned()
                + &around(": ", self.bounds(&one["kind"]["type"]["bounds"]), "")
        });
        let clauses = each(&generics["where_predicates"]).map(|clause| {
            let clause = &clause["bound_predicate"];
            format!(
                "{}: {}",
                self.kind(&clause["type"]),
                self.bounds(&clause["bounds"])
            )
        });
        around(
            "<",
            Vec::from_iter(parameters.chain(clauses)).join(", "),
            ">",
        )
    }
}

/// Whether each implementation of a trait must give this member.
fn is_required(member: &Value) -> bool {
    match variant(&member["inner"]) {
        ("function", function) => function["has_body"] == false,
        ("assoc_const", constant) => constant["value"].is_null(),
        ("assoc_type", kind) => kind["type"].is_null(),
        _ => false,
    }
}
