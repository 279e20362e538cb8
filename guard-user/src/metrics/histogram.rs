//! A histogram of seconds. Unlike the library's, it can pass between processes and be added up.

use std::fmt;

use prometheus_client::encoding::{EncodeMetric, MetricEncoder, NoLabelSet};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::histogram::exponential_buckets;

use crate::control::proto::Histogram;

impl Histogram {
    pub(super) fn observe(&mut self, seconds: f64) {
        self.buckets.resize(BUCKETS, 0);
        self.buckets[bounds().take_while(|&bound| bound < seconds).count()] += 1;
        self.sum += seconds;
    }

    pub(super) fn add(&mut self, other: Option<Self>) {
        let other = other.unwrap_or_default();
        self.buckets.resize(BUCKETS, 0);
        for (sum, count) in self.buckets.iter_mut().zip(other.buckets) {
            *sum += count;
        }
        self.sum += other.sum;
    }
}

impl EncodeMetric for Histogram {
    fn encode(&self, mut encoder: MetricEncoder<'_>) -> fmt::Result {
        let buckets: Vec<_> = bounds().zip(self.buckets.iter().copied()).collect();
        encoder.encode_histogram::<NoLabelSet>(self.sum, self.buckets.iter().sum(), &buckets, None)
    }

    fn metric_type(&self) -> MetricType {
        MetricType::Histogram
    }
}

fn bounds() -> impl Iterator<Item = f64> {
    exponential_buckets(0.001, 2.0, BUCKETS as u16 - 1).chain([f64::INFINITY])
}

const BUCKETS: usize = 17;
