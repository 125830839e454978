//! Finds the pages, and takes each apart.

use std::{env, fs};

use pulldown_cmark::{CodeBlockKind, Event, Options, Parser, Tag, TagEnd};

use crate::{read, source};

#[derive(Default)]
pub struct Page {
    /// From the top of the repository.
    pub path: String,
    pub samples: Vec<Sample>,
    /// The code in its text and tables.
    pub spans: Vec<String>,
    pub links: Vec<String>,
    /// Its headings, as links spell them.
    pub anchors: Vec<String>,
}

pub struct Sample {
    /// `PATH:LINE`.
    pub place: String,
    /// Empty if it names none.
    pub language: String,
    pub text: String,
}

pub fn pages() -> Vec<Page> {
    let mut paths = vec!["README.md".to_owned()];
    for entry in fs::read_dir(source("docs")).unwrap() {
        paths.push(format!("docs/{}", entry.unwrap().file_name().display()));
    }
    let only = env::var("MANUAL_PAGE").ok();
    paths.retain(|path| path.ends_with(".md") && only.as_ref().is_none_or(|only| only == path));
    paths.sort();
    assert!(!paths.is_empty(), "there is no page {only:?}");
    paths.iter().map(|path| Page::read(path)).collect()
}

impl Page {
    pub fn read(path: &str) -> Self {
        let markdown = read(path);
        let mut page = Self {
            path: path.into(),
            ..Self::default()
        };
        // Since the start of the last heading or sample.
        let (mut text, mut language) = (String::new(), String::new());
        for (event, range) in Parser::new_ext(&markdown, Options::ENABLE_TABLES).into_offset_iter()
        {
            match event {
                Event::Start(Tag::Heading { .. }) => text.clear(),
                Event::End(TagEnd::Heading(_)) => page.anchors.push(anchor(&text)),
                Event::Start(Tag::CodeBlock(kind)) => {
                    text.clear();
                    language = match kind {
                        CodeBlockKind::Fenced(name) => name.into_string(),
                        CodeBlockKind::Indented => String::new(),
                    };
                }
                Event::End(TagEnd::CodeBlock) => page.samples.push(Sample {
                    place: format!("{path}:{}", markdown[..range.start].lines().count() + 1),
                    language: language.clone(),
                    text: text.clone(),
                }),
                Event::Start(Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }) => {
                    page.links.push(dest_url.into_string());
                }
                Event::Code(code) => {
                    text += &code;
                    page.spans.push(code.into_string());
                }
                Event::Text(more) => text += &more,
                _ => {}
            }
        }
        page
    }
}

fn anchor(heading: &str) -> String {
    let words = heading.to_lowercase().replace(' ', "-");
    words.replace(|c: char| !c.is_alphanumeric() && c != '-' && c != '_', "")
}
