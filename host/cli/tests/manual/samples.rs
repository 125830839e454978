//! Every sample is run, and its language says how:
//!
//! | Language | Must |
//! |---|---|
//! | `sh` | Succeed. Those of a page run in order, in one shell on a [`Node`]. |
//! | `text` | Be among what they print, line by line. `…` stands for anything. |
//! | `toml` | Be a settings file that gets no warning. |
//! | Any other | Be quoted from a file in `examples/`, all of which have tests, or be in [`ELSEWHERE`]. |

use std::fs;
use std::path::Path;

use crate::node::Node;
use crate::page::{Page, Sample, pages};
use crate::{assert_none, source};

/// Samples that need more than a node has: the page, words in the sample, and the test that
/// takes it from that page.
const ELSEWHERE: &[(&str, &str, &str)] = &[
    (
        "docs/halo.md",
        "int main(",
        "host/capi/tests/installed/halo.rs",
    ),
    (
        "docs/halo.md",
        "mpicc -O2",
        "host/capi/tests/installed/halo.rs",
    ),
    ("docs/nekrs.md", "", "host/capi/tests/installed/halo.rs"),
    (
        "docs/plugins.md",
        "--lang rust",
        "host/cli/tests/plugins/sdk.rs",
    ),
    (
        "docs/plugins.md",
        "--lang c\n",
        "host/cli/tests/plugins/sdk.rs",
    ),
    (
        "docs/plugins.md",
        "rule:",
        "host/cli/tests/plugins/check.rs",
    ),
    (
        "docs/troubleshooting.md",
        "WAITS FOR",
        "host/cli/tests/jobs/inspect.rs",
    ),
    ("docs/install.md", "", "xtask/tests/shipping"),
];

fn is_elsewhere(page: &Page, sample: &Sample) -> bool {
    ELSEWHERE.iter().any(|&(path, words, test)| {
        path == page.path
            && sample.text.contains(words)
            && any_file(&source(test), &|text| text.contains(path))
    })
}

/// Whether the file, or one under the folder, has such a text.
fn any_file(path: &Path, is_it: &dyn Fn(&str) -> bool) -> bool {
    match fs::read_dir(path) {
        Ok(mut entries) => entries.any(|entry| any_file(&entry.unwrap().path(), is_it)),
        Err(_) => fs::read_to_string(path).is_ok_and(|text| is_it(&text)),
    }
}

/// Whether an example has the sample's lines in a row, however they are indented.
fn is_quoted(sample: &Sample) -> bool {
    let lines = |text: &str| String::from_iter(text.lines().flat_map(|line| ["\n", line.trim()]));
    any_file(&source("examples"), &|file| {
        lines(file).contains(&lines(&sample.text))
    })
}

fn is_printed(expected: &str, output: &str) -> bool {
    output.lines().any(|line| {
        let mut pieces = expected.split('…');
        pieces
            .try_fold(line, |rest, piece| Some(rest.split_once(piece)?.1))
            .is_some()
    })
}

/// The shell commands that try a sample here, if any do.
fn commands(sample: &Sample) -> Option<String> {
    let text = &sample.text;
    match sample.language.as_str() {
        "sh" => Some(text.clone()),
        "toml" => Some(format!(
            "cat >sample.toml <<'END'\n{text}END\n\
             MEMLANE_CONFIG=sample.toml memlane info >/dev/null 2>warnings || cat warnings\n\
             diff /dev/null warnings\n"
        )),
        _ => None,
    }
}

fn try_page(page: &Page) -> Vec<String> {
    let (mut script, mut printed, mut mistakes) = (String::new(), Vec::new(), Vec::new());
    for sample in page
        .samples
        .iter()
        .filter(|sample| !is_elsewhere(page, sample))
    {
        let place = &sample.place;
        if let Some(commands) = commands(sample) {
            script += &format!("echo '== {place}'\n{commands}");
        } else if sample.language == "text" {
            printed.extend(sample.text.lines().map(|line| (place, line)));
        } else if !is_quoted(sample) {
            mistakes.push(format!(
                "{place}: no test runs this sample; see {}",
                file!()
            ));
        }
    }
    let outcome = match script.as_str() {
        "" => Ok(String::new()),
        script => Node::for_script(script).run(script),
    };
    match outcome {
        Err(output) => mistakes.push(format!(
            "{}: its last sample here failed:\n{output}",
            page.path
        )),
        Ok(output) => {
            printed.retain(|(_, line)| !is_printed(line, &output));
            let missing = |(place, line)| format!("{place}: {line:?} is not in:\n{output}");
            mistakes.extend(printed.into_iter().map(missing));
        }
    }
    mistakes
}

#[test]
#[ignore = "rig: root, network-tools, openmpi, mpich, verbs, mlx5-commands"]
fn every_sample_runs() {
    assert_none(pages().iter().flat_map(try_page).collect());
}
