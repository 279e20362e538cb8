//! The rules that take traffic past a port.

use std::process::Command;

/// This namespace's NAT rules.
pub(crate) struct Nat {
    rules: String,
    /// Only `nft` lists every table, so without it there may be more.
    is_complete: bool,
}

impl Nat {
    pub(crate) fn read() -> Self {
        let list = |command: &str| {
            let mut words = command.split(' ');
            let output = Command::new(words.next()?)
                .args(words)
                .env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin")
                .output();
            String::from_utf8(output.ok().filter(|output| output.status.success())?.stdout).ok()
        };
        let lists =
            ["nft -nn list ruleset", "iptables-save -t nat", "ip6tables-save -t nat"].map(list);
        Self { is_complete: lists[0].is_some(), rules: lists.into_iter().flatten().collect() }
    }

    /// Returns the `nat` of a port's status.
    pub(crate) fn state(&self, port: u16) -> &'static str {
        match (self.diverts(port), self.is_complete) {
            (true, _) => "diverted",
            (false, true) => "none",
            (false, false) => "unknown",
        }
    }

    /// Whether a rule sends connections for this port elsewhere, before sk_lookup sees them.
    pub(crate) fn diverts(&self, port: u16) -> bool {
        let covers = |word: &str| {
            let (low, high) = word.split_once(['-', ':']).unwrap_or((word, word));
            low.parse()
                .is_ok_and(|low: u16| high.parse().is_ok_and(|high| (low..=high).contains(&port)))
        };
        let diverts = |rule: &str| {
            let ports = rule.split_once("dport")?.1.trim_start_matches('s').trim_start();
            let ports = if ports.starts_with('{') {
                ports.split('}').next()?
            } else {
                ports.split(' ').next()?
            };
            let is_nat =
                (rule.contains("dnat") || rule.contains("redirect")) && !rule.contains("udp");
            Some(is_nat && ports.split([' ', ',']).any(covers))
        };
        self.rules.to_lowercase().lines().any(|rule| diverts(rule) == Some(true))
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_published_port_is_found_in_either_syntax() {
        for (rule, diverts) in [
            (
                "-A DOCKER ! -i docker0 -p tcp -m tcp --dport 8000 -j DNAT --to-destination 172.17.0.2:80",
                true,
            ),
            ("-A X -p tcp -m multiport --dports 80,7000:9000 -j REDIRECT", true),
            ("tcp dport { 80, 8000 } dnat ip to 10.0.0.2", true),
            ("tcp dport 80 dnat to 10.0.0.2:8000", false),
            ("udp dport 8000 dnat to 10.0.0.2", false),
            ("tcp dport 8000 accept", false),
        ] {
            let state = |is_complete| super::Nat { rules: rule.into(), is_complete }.state(8000);
            let expected = if diverts { ["diverted"; 2] } else { ["none", "unknown"] };
            assert_eq!([state(true), state(false)], expected, "{rule}");
        }
    }
}
