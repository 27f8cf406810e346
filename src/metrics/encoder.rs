//! Writes metrics in Prometheus's text format.
//!
//! The prometheus crate's `TextEncoder` needs every series as a struct first, which for a large fleet was measured
//! at ten times the memory of the text. A test holds this encoder to the output of the crate's.

use std::fmt::Write;

use jiff::Timestamp;
use prometheus::proto::{MetricFamily, MetricType};

const CHUNK_BYTES: usize = 48 << 10;

/// The body of a response to `/metrics`. It is kept in chunks, so that megabytes are never copied to make room.
#[derive(Default)]
pub struct Exposition {
    chunks: Vec<String>,
}

impl Exposition {
    /// Adds the families that have at least one series.
    pub fn add(&mut self, families: impl IntoIterator<Item = Family>) {
        for Family { name, help, kind, full_chunks, chunk, .. } in families {
            if chunk.is_empty() {
                continue;
            }
            self.chunks.push(format!("# HELP {name} {help}\n# TYPE {name} {kind}\n"));
            self.chunks.extend(full_chunks);
            self.chunks.push(chunk);
        }
    }

    /// Adds what a registry of the prometheus crate has gathered.
    pub fn add_gathered(&mut self, families: &[MetricFamily]) {
        self.add(families.iter().filter_map(Family::from_gathered));
    }

    pub fn size_in_bytes(&self) -> usize {
        self.chunks.iter().map(String::len).sum()
    }

    pub fn into_chunks(self) -> Vec<String> {
        self.chunks
    }
}

/// One metric and its series, as text.
#[derive(Clone)]
pub struct Family {
    name: String,
    help: String,
    kind: &'static str,
    /// The label names in sorted order, each with the index of its value in the calls that add a series.
    labels: Vec<(String, usize)>,
    full_chunks: Vec<String>,
    chunk: String,
}

/// The values of one series of a histogram.
pub struct HistogramValues {
    /// Each finite upper bound, with the number of observations up to it.
    pub buckets: Vec<(f64, u64)>,
    pub count: u64,
    pub sum: f64,
}

impl Family {
    /// `name` is without the prefix `fleetup_`, here and in the other constructors.
    pub fn gauge(name: &str, labels: &[&str], help: &str) -> Self {
        Self::new("gauge", format!("fleetup_{name}"), labels, help)
    }

    pub fn counter(name: &str, labels: &[&str], help: &str) -> Self {
        Self::new("counter", format!("fleetup_{name}"), labels, help)
    }

    pub fn histogram(name: &str, labels: &[&str], help: &str) -> Self {
        Self::new("histogram", format!("fleetup_{name}"), labels, help)
    }

    fn new(kind: &'static str, name: String, labels: &[&str], help: &str) -> Self {
        let mut labels: Vec<_> = labels.iter().map(|label| label.to_string()).zip(0..).collect();
        labels.sort_unstable();
        Self { name, help: help.to_owned(), kind, labels, full_chunks: Vec::new(), chunk: String::new() }
    }

    fn from_gathered(gathered: &MetricFamily) -> Option<Self> {
        let kind = match gathered.get_field_type() {
            MetricType::COUNTER => "counter",
            MetricType::GAUGE => "gauge",
            MetricType::HISTOGRAM => "histogram",
            // The crate has no collector of these types.
            MetricType::SUMMARY | MetricType::UNTYPED => return None,
        };
        let labels: Vec<_> = gathered.get_metric().first()?.get_label().iter().map(|pair| pair.name()).collect();
        let mut family = Self::new(kind, gathered.name().to_owned(), &labels, gathered.help());
        for metric in gathered.get_metric() {
            let values: Vec<_> = metric.get_label().iter().map(|pair| pair.value()).collect();
            match gathered.get_field_type() {
                MetricType::COUNTER => family.set(&values, metric.get_counter().get_value()),
                MetricType::HISTOGRAM => {
                    let histogram = metric.get_histogram();
                    let buckets = histogram.get_bucket().iter();
                    let histogram = HistogramValues {
                        buckets: buckets.map(|bucket| (bucket.upper_bound(), bucket.cumulative_count())).collect(),
                        count: histogram.get_sample_count(),
                        sum: histogram.get_sample_sum(),
                    };
                    family.set_histogram(&values, &histogram);
                }
                _ => family.set(&values, metric.get_gauge().get_value()),
            }
        }
        Some(family)
    }

    /// Adds a series to a gauge or a counter.
    pub fn set(&mut self, label_values: &[&str], value: impl Into<f64>) {
        self.write_sample("", label_values, None, value.into());
    }

    pub fn set_histogram(&mut self, label_values: &[&str], histogram: &HistogramValues) {
        for (bound, count) in &histogram.buckets {
            self.write_sample("_bucket", label_values, Some(&bound.to_string()), *count as f64);
        }
        self.write_sample("_bucket", label_values, Some("+Inf"), histogram.count as f64);
        self.write_sample("_sum", label_values, None, histogram.sum);
        self.write_sample("_count", label_values, None, histogram.count as f64);
    }

    fn write_sample(&mut self, suffix: &str, label_values: &[&str], upper_bound: Option<&str>, value: f64) {
        if self.chunk.len() > CHUNK_BYTES {
            self.full_chunks.push(std::mem::replace(&mut self.chunk, String::with_capacity(CHUNK_BYTES + 1024)));
        }
        let text = &mut self.chunk;
        text.extend([&self.name, suffix]);
        let labels = self.labels.iter().map(|(name, index)| (name.as_str(), label_values[*index]));
        let mut separator = "{";
        for (name, label_value) in labels.chain(upper_bound.map(|bound| ("le", bound))) {
            text.extend([separator, name, "=\""]);
            push_escaped(text, label_value);
            text.push('"');
            separator = ",";
        }
        if separator == "," {
            text.push('}');
        }
        match value {
            // Nearly all values are 0 or 1, and formatting a float is slow.
            0.0 => text.push_str(" 0\n"),
            1.0 => text.push_str(" 1\n"),
            other => drop(writeln!(text, " {other}")),
        }
    }
}

fn push_escaped(text: &mut String, label_value: &str) {
    if label_value.bytes().any(|byte| matches!(byte, b'\\' | b'"' | b'\n')) {
        text.push_str(&label_value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n"));
    } else {
        text.push_str(label_value);
    }
}

/// A time as the value of a `_timestamp_seconds` metric.
pub fn unix_seconds(time: Timestamp) -> f64 {
    time.as_duration().as_secs_f64()
}

#[cfg(test)]
mod tests {
    use prometheus::{GaugeVec, HistogramOpts, HistogramVec, IntCounter, Opts, Registry, TextEncoder};

    use super::*;

    #[test]
    fn many_series_with_awkward_labels_are_encoded_as_the_prometheus_crate_encodes_them() {
        let labels = ["z", "a"];
        let mut ours = Family::gauge("example", &labels, "Help.");
        let theirs = GaugeVec::new(Opts::new("fleetup_example", "Help."), &labels).unwrap();
        for number in 0..5000 {
            let values = ["} 1\n\"é\\", &format!("{number:04}")];
            ours.set(&values, f64::from(number) / 4.0);
            theirs.with_label_values(&values).set(f64::from(number) / 4.0);
        }
        let mut exposition = Exposition::default();
        exposition.add([ours]);
        let registry = Registry::new();
        registry.register(Box::new(theirs)).unwrap();
        let expected = TextEncoder::new().encode_to_string(&registry.gather()).unwrap();
        assert_eq!(exposition.size_in_bytes(), expected.len());
        assert_eq!(exposition.into_chunks().concat(), expected);
    }

    #[test]
    fn gathered_counters_and_histograms_are_encoded_as_the_prometheus_crate_encodes_them() {
        let counter = IntCounter::new("requests_total", "Help.").unwrap();
        counter.inc_by(7);
        let histogram = HistogramVec::new(HistogramOpts::new("latency_seconds", "Help."), &["verb"]).unwrap();
        for (verb, seconds) in [("get", 0.02), ("get", 0.3), ("list", 60.0)] {
            histogram.with_label_values(&[verb]).observe(seconds);
        }
        let registry = Registry::new();
        registry.register(Box::new(counter)).unwrap();
        registry.register(Box::new(histogram)).unwrap();
        let mut exposition = Exposition::default();
        exposition.add_gathered(&registry.gather());
        assert_eq!(exposition.into_chunks().concat(), TextEncoder::new().encode_to_string(&registry.gather()).unwrap());
    }
}
