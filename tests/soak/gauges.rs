//! What a daemon holds, as the kernel tells it.

use std::collections::BTreeSet;
use std::time::Duration;
use std::{fmt, fs};

use anyhow::{Context, Result, ensure};
use aya::maps::{HashMap, Map, MapData};
use guard_common::{Ceiling, FLOW_BYTES, FlowKey};

pub(crate) struct Gauges {
    /// Memory is in KiB, and leaves out the pages of files.
    memory: u64,
    descriptors: usize,
    entries: usize,
}

impl Gauges {
    /// Reads the gauges once the connections that have just ended are gone.
    pub(crate) async fn at_rest(process: u32) -> Result<Self> {
        tokio::time::sleep(Duration::from_secs(1)).await;
        Self::read(process)
    }

    pub(crate) fn read(process: u32) -> Result<Self> {
        let field = |file: &str, name: &str| -> Option<u64> {
            let text = fs::read_to_string(format!("/proc/{process}/{file}")).ok()?;
            text.lines()
                .find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok())
        };
        let mut descriptors = 0;
        // Several descriptors may name one map.
        let mut ids = BTreeSet::new();
        for entry in fs::read_dir(format!("/proc/{process}/fd"))?.flatten() {
            descriptors += 1;
            if fs::read_link(entry.path())
                .is_ok_and(|target| target.ends_with("anon_inode:bpf-map"))
            {
                let id = field(&format!("fdinfo/{}", entry.file_name().display()), "map_id:");
                ids.insert(id.context("a map has no id")? as u32);
            }
        }
        let maps = ids.into_iter().filter_map(|id| count_entries(id).transpose());
        let maps = maps.collect::<Result<Vec<_>>>()?;
        ensure!(maps.len() == 3, "{} of the 3 maps of connections were found", maps.len());
        let memory = field("status", "RssAnon:").context("the daemon has died")?;
        Ok(Self { memory, descriptors, entries: maps.iter().sum() })
    }

    /// The audit log holds a descriptor or two now and then.
    pub(crate) fn counts_no_more_than(&self, early: &Self) -> bool {
        self.descriptors <= early.descriptors + 2 && self.entries <= early.entries
    }

    pub(crate) fn is_flat_from(&self, early: &Self) -> bool {
        self.memory <= early.memory + early.memory / 20 && self.counts_no_more_than(early)
    }
}

impl fmt::Display for Gauges {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let memory = self.memory as f64 / 1024.0;
        write!(formatter, "{memory:.1} MiB | {} | {}", self.descriptors, self.entries)
    }
}

/// Counts a map's entries, or returns `None` if it has no entry for each connection.
fn count_entries(id: u32) -> Result<Option<usize>> {
    fn count<V: aya::Pod>(map: Map) -> Result<Option<usize>> {
        Ok(Some(HashMap::<_, FlowKey, V>::try_from(map)?.keys().count()))
    }
    let data = MapData::from_id(id)?;
    match data.info()?.name() {
        b"EXEMPT" => count::<u32>(Map::HashMap(data)),
        b"CEILINGS" => count::<Ceiling>(Map::HashMap(data)),
        b"FLOWS" => count::<[u8; FLOW_BYTES]>(Map::LruHashMap(data)),
        _ => Ok(None),
    }
}
