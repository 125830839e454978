//! Runs one case in one or two child processes, and turns whatever becomes of them into a verdict.
//! No code of the plugin runs in this process.

use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::Child;
use std::thread;
use std::time::{Duration, Instant};

use super::child::{Answer, Order};

/// A child, which does not outlive this value.
struct Running {
    child: Child,
    output: UnixStream,
    text: Vec<u8>,
}

impl Running {
    fn start(order: &Order, partner: UnixStream) -> io::Result<Self> {
        let (output, theirs) = UnixStream::pair()?;
        output.set_nonblocking(true)?;
        let child = crate::child::command()?
            .args(["plugin", "case", &serde_json::to_string(order)?])
            .stdin(OwnedFd::from(partner))
            .stdout(OwnedFd::from(theirs))
            .spawn()?;
        Ok(Self {
            child,
            output,
            text: Vec::new(),
        })
    }

    /// `None` while the child is still at work.
    fn answer(&mut self) -> io::Result<Option<Answer>> {
        let status = self.child.try_wait()?;
        // This ends with an error when there is no more for now.
        let _ = self.output.read_to_end(&mut self.text);
        Ok(match (serde_json::from_slice(&self.text), status) {
            (
                Ok(answer @ (Answer::Broken { .. } | Answer::Skipped(_) | Answer::PartnerLeft)),
                _,
            ) => Some(answer),
            (_, None) => None,
            (Ok(Answer::Dying), _) => Some(Answer::Passed),
            (Ok(answer), Some(status)) if status.success() => Some(answer),
            (_, Some(status)) => Some(Answer::Crashed(status.to_string())),
        })
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn failure(detail: String) -> Answer {
    Answer::Broken { rule: None, detail }
}

/// The first failure or skip of either process, or else the last answer.
pub fn run(order: &Order, paired: bool) -> io::Result<Answer> {
    let (one, other) = UnixStream::pair()?;
    let mut running = vec![Running::start(order, one)?];
    if paired {
        running.push(Running::start(
            &Order {
                first: false,
                ..order.clone()
            },
            other,
        )?);
    }
    let limit = order.patience * 4;
    let (deadline, mut verdict) = (Instant::now() + limit, None);
    let mut finished = Vec::new();
    while !running.is_empty() {
        if Instant::now() > deadline {
            return Ok(failure(format!(
                "a call blocked, or the case did not end in {limit:?}"
            )));
        }
        thread::sleep(Duration::from_millis(1));
        for index in (0..running.len()).rev() {
            let Some(answer) = running[index].answer()? else {
                continue;
            };
            match answer {
                Answer::Broken { .. } => return Ok(crash_among(&mut running)?.unwrap_or(answer)),
                Answer::Crashed(_) | Answer::Skipped(_) => return Ok(answer),
                Answer::PartnerLeft => verdict = Some(failure("one process left early".into())),
                answer => verdict = verdict.or(Some(answer)),
            }
            finished.push(running.remove(index));
        }
    }
    Ok(verdict.unwrap_or(Answer::PartnerLeft))
}

/// A process may notice its partner's crash, as a lost message, before that can be waited for.
fn crash_among(running: &mut [Running]) -> io::Result<Option<Answer>> {
    thread::sleep(Duration::from_millis(100));
    let answers = running
        .iter_mut()
        .map(Running::answer)
        .collect::<io::Result<Vec<_>>>()?;
    Ok(answers
        .into_iter()
        .flatten()
        .find(|answer| matches!(answer, Answer::Crashed(_))))
}
