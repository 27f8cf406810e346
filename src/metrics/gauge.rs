//! Gauges, written straight as text. Through the crate's model, a large fleet's take ten times the memory.

use std::fmt::Write;

const PIECE: usize = 48 << 10;

/// In pieces, so that megabytes of it are never copied to make room.
#[derive(Default)]
pub struct Text(Vec<String>);

impl Text {
    pub fn push(&mut self, piece: String) {
        self.0.push(piece);
    }

    /// Adds those that have a series.
    pub fn add(&mut self, gauges: impl IntoIterator<Item = Gauge>) {
        for Gauge { name, help, full, samples, .. } in gauges.into_iter().filter(|gauge| !gauge.samples.is_empty()) {
            self.push(format!("# HELP fleetup_{name} {help}\n# TYPE fleetup_{name} gauge\n"));
            self.0.extend(full.into_iter().chain([samples]));
        }
    }

    /// In bytes.
    pub fn size(&self) -> usize {
        self.0.iter().map(String::len).sum()
    }

    pub fn into_pieces(self) -> Vec<String> {
        self.0
    }
}

pub struct Gauge {
    name: &'static str,
    help: &'static str,
    /// In the order of their names, each with its place among the values.
    labels: Vec<(&'static str, usize)>,
    /// The pieces before `samples`.
    full: Vec<String>,
    samples: String,
}

impl Gauge {
    pub fn new(name: &'static str, labels: &[&'static str], help: &'static str) -> Self {
        let mut labels: Vec<_> = labels.iter().copied().zip(0..).collect();
        labels.sort_unstable();
        Self { name, help, labels, full: Vec::new(), samples: String::new() }
    }

    pub fn set(&mut self, values: &[&str], value: impl Into<f64>) {
        if self.samples.len() > PIECE {
            self.full.push(std::mem::replace(&mut self.samples, String::with_capacity(PIECE + 1024)));
        }
        let text = &mut self.samples;
        text.extend(["fleetup_", self.name]);
        for (index, (name, place)) in self.labels.iter().enumerate() {
            text.extend([if index == 0 { "{" } else { "," }, name, "=\""]);
            match values[*place] {
                plain if !plain.bytes().any(|byte| matches!(byte, b'\\' | b'"' | b'\n')) => text.push_str(plain),
                other => text.push_str(&other.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n")),
            }
            text.push_str(if index + 1 == self.labels.len() { "\"}" } else { "\"" });
        }
        match value.into() {
            // Nearly all are one of these, and formatting a float is slow.
            0.0 => text.push_str(" 0\n"),
            1.0 => text.push_str(" 1\n"),
            other => drop(writeln!(text, " {other}")),
        }
    }
}

#[cfg(test)]
mod tests {
    use prometheus::{GaugeVec, Opts, Registry, TextEncoder};

    use super::*;

    #[test]
    fn it_writes_what_the_crate_would() {
        let (labels, mut text) = (["z", "a"], Text::default());
        let mut ours = Gauge::new("it", &labels, "Help.");
        let theirs = GaugeVec::new(Opts::new("fleetup_it", "Help."), &labels).unwrap();
        for number in 0..5000 {
            let (values, value) = (["} 1\n\"é\\", &format!("{number:04}")], f64::from(number) / 4.0);
            ours.set(&values, value);
            theirs.with_label_values(&values).set(value);
        }
        text.add([ours]);
        let registry = Registry::new();
        registry.register(Box::new(theirs)).unwrap();
        let expected = TextEncoder::new().encode_to_string(&registry.gather()).unwrap();
        assert_eq!((text.size(), text.into_pieces().concat()), (expected.len(), expected));
    }
}
