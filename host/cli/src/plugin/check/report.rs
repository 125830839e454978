//! The results of a check, as lines while it runs or as one JSON object at its end.

use std::io::{Write, stdout};
use std::path::Path;

use anyhow::Result;
use serde::Serialize;

use super::child::Answer;
use crate::text::{json, printable};

#[derive(Serialize)]
pub struct Report {
    file: String,
    /// `None` if the manifest cannot be read.
    plugin: Option<String>,
    passed: usize,
    failed: usize,
    skipped: usize,
    cases: Vec<Row>,
    #[serde(skip)]
    json: bool,
}

#[derive(Serialize)]
struct Row {
    case: &'static str,
    device: String,
    outcome: &'static str,
    rule: String,
    detail: String,
}

impl Report {
    pub fn new(file: &Path, json: bool) -> Self {
        let file = file.to_string_lossy().into();
        Self {
            file,
            plugin: None,
            passed: 0,
            failed: 0,
            skipped: 0,
            cases: Vec::new(),
            json,
        }
    }

    pub fn name(&mut self, plugin: &str) {
        self.plugin = Some(plugin.into());
    }

    pub fn add(
        &mut self,
        case: &'static str,
        device: &str,
        rule: &str,
        answer: Answer,
    ) -> Result<()> {
        let (count, outcome, other_rule, detail) = match answer {
            Answer::Passed => (&mut self.passed, "passed", None, String::new()),
            Answer::Skipped(why) => (&mut self.skipped, "skipped", None, why),
            Answer::Broken { rule, detail } => (&mut self.failed, "failed", rule, detail),
            Answer::Crashed(status) => {
                let detail = format!("the process crashed or exited ({status})");
                (&mut self.failed, "failed", None, detail)
            }
            _ => (
                &mut self.failed,
                "failed",
                None,
                "the case gave no verdict".into(),
            ),
        };
        *count += 1;
        let rule = other_rule.unwrap_or(rule.into());
        if !self.json {
            let mut out = stdout().lock();
            let place = if device.is_empty() {
                String::new()
            } else {
                format!(" on {}", printable(device))
            };
            writeln!(out, "{outcome:8}{case}{place}")?;
            if outcome == "failed" {
                writeln!(
                    out,
                    "        rule:  {rule}\n        found: {}",
                    printable(&detail)
                )?;
            } else if !detail.is_empty() {
                writeln!(out, "        {}", printable(&detail))?;
            }
        }
        self.cases.push(Row {
            case,
            device: device.into(),
            outcome,
            rule,
            detail,
        });
        Ok(())
    }

    /// Whether no case failed.
    pub fn finish(self) -> Result<bool> {
        let Self {
            passed,
            failed,
            skipped,
            ..
        } = self;
        if self.json {
            writeln!(stdout(), "{}", json(&serde_json::to_string(&self)?))?;
        } else if self.cases.len() == 2 && skipped == 1 {
            writeln!(
                stdout(),
                "\nNothing but the file was checked: run this where the plugin has a device."
            )?;
        } else {
            writeln!(
                stdout(),
                "\n{passed} passed, {failed} failed, {skipped} skipped"
            )?;
        }
        Ok(failed == 0)
    }
}
