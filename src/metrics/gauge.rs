//! Gauges, written straight as text. Through the crate's model, a large fleet's take ten times the memory.

use std::fmt::Write;

pub struct Gauge {
    name: &'static str,
    help: &'static str,
    /// In the order of their names, each with its place among the values.
    labels: Vec<(&'static str, usize)>,
    samples: String,
}

impl Gauge {
    pub fn new(name: &'static str, labels: &[&'static str], help: &'static str) -> Self {
        let mut labels: Vec<_> = labels.iter().copied().zip(0..).collect();
        labels.sort_unstable();
        Self { name, help, labels, samples: String::new() }
    }

    pub fn set(&mut self, values: &[&str], value: impl Into<f64>) {
        let text = &mut self.samples;
        text.extend(["fleetup_", self.name]);
        for (index, (name, place)) in self.labels.iter().enumerate() {
            text.extend([if index == 0 { "{" } else { "," }, name, "=\""]);
            match values[*place] {
                plain if !plain.contains(['\\', '"', '\n']) => text.push_str(plain),
                other => text.push_str(&other.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n")),
            }
            text.push_str(if index + 1 == self.labels.len() { "\"}" } else { "\"" });
        }
        writeln!(text, " {}", value.into()).ok();
    }
}

/// Adds those that have a series.
pub fn write(text: &mut String, gauges: impl IntoIterator<Item = Gauge>) {
    for Gauge { name, help, samples, .. } in gauges.into_iter().filter(|gauge| !gauge.samples.is_empty()) {
        write!(text, "# HELP fleetup_{name} {help}\n# TYPE fleetup_{name} gauge\n{samples}").ok();
    }
}

#[cfg(test)]
mod tests {
    use prometheus::{GaugeVec, Opts, TextEncoder, core::Collector};

    use super::*;

    #[test]
    fn it_writes_what_the_crate_would() {
        let (labels, values) = (["z", "a"], ["} 1\n\"é\\", ""]);
        let (mut ours, mut text) = (Gauge::new("it", &labels, "Help."), String::new());
        ours.set(&values, 0.25);
        write(&mut text, [ours]);
        let theirs = GaugeVec::new(Opts::new("fleetup_it", "Help."), &labels).unwrap();
        theirs.with_label_values(&values).set(0.25);
        assert_eq!(text, TextEncoder::new().encode_to_string(&theirs.collect()).unwrap());
    }
}
