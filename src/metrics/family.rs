//! Builds metric families from values, where the crate's collectors would only count up from zero.

use jiff::Timestamp;
use prometheus::proto::{LabelPair, Metric, MetricFamily, MetricType};

pub struct Family {
    family: MetricFamily,
    labels: Vec<&'static str>,
}

impl Family {
    pub fn new(kind: MetricType, name: &str, labels: &[&'static str], help: &str) -> Self {
        let mut family = MetricFamily::default();
        family.set_name(format!("fleetup_{name}"));
        family.set_help(help.to_owned());
        family.set_field_type(kind);
        Self { family, labels: labels.to_vec() }
    }

    pub fn add(&mut self, values: &[&str], fill: impl FnOnce(&mut Metric)) {
        debug_assert_eq!(values.len(), self.labels.len());
        let pair = |(name, value): (&&str, &&str)| {
            let mut pair = LabelPair::default();
            pair.set_name((*name).to_owned());
            pair.set_value((*value).to_owned());
            pair
        };
        let mut pairs: Vec<_> = self.labels.iter().zip(values).map(pair).collect();
        pairs.sort();
        let mut metric = Metric::from_label(pairs);
        fill(&mut metric);
        self.family.mut_metric().push(metric);
    }
}

/// The encoder refuses a family with no series.
pub fn finish(families: impl IntoIterator<Item = Family>) -> Vec<MetricFamily> {
    families.into_iter().map(|built| built.family).filter(|family| !family.get_metric().is_empty()).collect()
}

pub fn seconds(time: Timestamp) -> f64 {
    time.as_duration().as_secs_f64()
}
