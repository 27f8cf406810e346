//! The end of what a check's program prints.

use std::io;

use tokio::net::unix::pipe::Receiver;

use crate::{exec::MAX_OUTPUT, k8s::client::Client, util::redact};

/// What is shown has to fit into one message.
const SHOWN_BYTES: usize = 500;
const SHOWN_LINES: usize = 5;
/// More is kept, so that no secret is cut in two before it is hidden.
const KEPT_BYTES: usize = 64 << 10;

pub struct Output {
    pipe: Receiver,
    tail: Vec<u8>,
    size: u64,
}

impl Output {
    /// With the end that the program writes to.
    pub fn new() -> io::Result<(Self, io::PipeWriter)> {
        let (reader, writer) = io::pipe()?;
        Ok((Self { pipe: Receiver::from_owned_fd(reader.into())?, tail: Vec::new(), size: 0 }, writer))
    }

    /// Ends when every writer has closed the pipe, and fails when they print too much. It is safe to cancel.
    pub async fn read_to_end(&mut self) -> io::Result<()> {
        while self.pipe.readable().await.is_ok() {
            let mut chunk = [0; 8192];
            let count = match self.pipe.try_read(&mut chunk) {
                Err(error) if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => {
                    continue;
                }
                Ok(0) | Err(_) => break,
                Ok(count) => count,
            };
            self.tail.extend_from_slice(&chunk[..count]);
            self.size += count as u64;
            if self.size > MAX_OUTPUT {
                return Err(io::Error::other(format!("its output is over the limit of {} MiB", MAX_OUTPUT >> 20)));
            }
            if self.tail.len() > 2 * KEPT_BYTES {
                self.tail.drain(..self.tail.len() - KEPT_BYTES);
            }
            // A program that prints without end must not take the thread.
            tokio::task::yield_now().await;
        }
        Ok(())
    }

    /// `None` if there are none, or if the credentials that have to be hidden cannot be read.
    pub async fn last_lines(&self, client: &Client) -> Option<String> {
        let text = String::from_utf8_lossy(&self.tail);
        if text.trim().is_empty() {
            return None;
        }
        let kubeconfig = client.kubeconfig().await.ok()?;
        let token = client.token().map(secrecy::ExposeSecret::expose_secret);
        let text = redact::without(&text, redact::secrets_in(&kubeconfig).into_iter().chain(token));
        let text = text.trim_end();
        let end = &text[text.ceil_char_boundary(text.len().saturating_sub(SHOWN_BYTES))..];
        let lines: Vec<_> = end.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
        Some(lines[lines.len().saturating_sub(SHOWN_LINES)..].join(" | "))
    }
}
