//! Attaches the ceilings to each interface, in the way that costs it least.

use std::any::Any;
use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use aya::Ebpf;
use aya::programs::tc::{self, NlOptions, TcAttachOptions, TcError};
use aya::programs::{
    LinkOrder, Program, ProgramError, SchedClassifier, TcAttachType, Xdp, XdpMode,
};
use log::{info, warn};

use super::interface::{Interface, Kind};

pub(super) struct Hooks {
    /// The key is the interface's index. Dropping a link detaches it.
    links: HashMap<u32, (String, Vec<Box<dyn Any>>)>,
    refreshed: Option<Instant>,
    uses_xdp: bool,
}

impl Hooks {
    pub(super) fn load(programs: &mut Ebpf) -> Result<Self> {
        program::<Xdp>(programs, REQUEST_XDP)?
            .load()
            .context("the kernel refused the XDP program")?;
        for name in [REQUEST_TC, REPLY_TC] {
            program::<SchedClassifier>(programs, name)?
                .load()
                .context("the kernel refused a tc program")?;
        }
        Ok(Self { links: HashMap::new(), refreshed: None, uses_xdp: false })
    }

    pub(super) fn uses_xdp(&self) -> bool {
        self.uses_xdp
    }

    /// The next refresh hooks every interface anew.
    pub(super) fn use_xdp(&mut self, uses_xdp: bool) {
        self.detach();
        self.uses_xdp = uses_xdp;
        self.refreshed = None;
    }

    /// Hooks the interfaces that have appeared. One that cannot be hooked only lacks the backstop.
    pub(super) fn refresh(&mut self, programs: &mut Ebpf) {
        if self.refreshed.is_some_and(|at| at.elapsed() < REFRESH) {
            return;
        }
        self.refreshed = Some(Instant::now());
        let interfaces = match Interface::all() {
            Ok(interfaces) => interfaces,
            Err(error) => return warn!("cannot list the interfaces: {error}"),
        };
        self.links.retain(|index, _| interfaces.iter().any(|interface| interface.index == *index));
        for interface in interfaces {
            self.links.entry(interface.index).or_insert_with(|| {
                let links = attach(programs, &interface, self.uses_xdp).unwrap_or_else(|error| {
                    warn!(
                        "{}: no kernel ceiling, only the daemon's limits: {error:#}",
                        interface.name
                    );
                    Vec::new()
                });
                (interface.name, links)
            });
        }
    }

    pub(super) fn uncapped(&self) -> Vec<String> {
        self.links
            .values()
            .filter(|(_, links)| links.is_empty())
            .map(|(name, _)| name.clone())
            .collect()
    }

    pub(super) fn detach(&mut self) {
        self.links.clear();
    }
}

fn attach(programs: &mut Ebpf, interface: &Interface, uses_xdp: bool) -> Result<Vec<Box<dyn Any>>> {
    let name = &interface.name;
    let xdp = match interface.kind() {
        Kind::Veth if !uses_xdp => Err("the policy lacks xdp = true"),
        Kind::Veth => {
            attach_xdp(programs, interface).map_err(|_| "it has another XDP program, or takes none")
        }
        Kind::Loopback => Err("XDP would copy every packet"),
        Kind::Ethernet => Err("XDP would cost it GRO"),
        Kind::Other => {
            info!("{name}: no kernel ceiling, only the daemon's limits: it is not Ethernet");
            return Ok(Vec::new());
        }
    };
    let (reply, hook) = attach_tc(programs, REPLY_TC, name, TcAttachType::Egress)?;
    let request = match xdp {
        Ok(link) => {
            info!("{name}: requests are capped in XDP, replies in {hook} egress");
            link
        }
        Err(reason) => {
            let (link, _) = attach_tc(programs, REQUEST_TC, name, TcAttachType::Ingress)?;
            info!(
                "{name}: requests are capped in {hook} ingress ({reason}), replies in {hook} egress"
            );
            link
        }
    };
    Ok(vec![request, reply])
}

/// A link cannot displace another program. The mode is generic because a veth loses native
/// `XDP_TX` unless its peer runs XDP too.
fn attach_xdp(programs: &mut Ebpf, interface: &Interface) -> Result<Box<dyn Any>> {
    let xdp = program::<Xdp>(programs, REQUEST_XDP)?;
    let link = xdp.attach_to_if_index(interface.index, XdpMode::Skb)?;
    Ok(Box::new(xdp.take_link(link)?))
}

fn attach_tc(
    programs: &mut Ebpf,
    name: &str,
    interface: &str,
    side: TcAttachType,
) -> Result<(Box<dyn Any>, &'static str)> {
    let classifier = program::<SchedClassifier>(programs, name)?;
    let first = TcAttachOptions::TcxOrder(LinkOrder::first());
    if std::env::var_os("STREAMGUARD_NO_TCX").is_none()
        && let Ok(link) = classifier.attach_with_options(interface, side, first)
    {
        return Ok((Box::new(classifier.take_link(link)?), "tcx"));
    }
    // Linux lacks tcx before 6.6. This filter outlives a killed daemon, and passes everything then.
    match tc::qdisc_add_clsact(interface) {
        Ok(()) | Err(TcError::AlreadyAttached | TcError::NetlinkError(_)) => {}
        Err(error) => return Err(error.into()),
    }
    let _none_was_left = tc::qdisc_detach_program(interface, side, name);
    // The handle is unique, or the old daemon of an upgrade would remove this filter as its own.
    let options = NlOptions { handle: std::process::id().into(), ..NlOptions::default() };
    let link =
        classifier.attach_with_options(interface, side, TcAttachOptions::Netlink(options))?;
    Ok((Box::new(classifier.take_link(link)?), "clsact"))
}

pub(super) fn program<'a, T>(programs: &'a mut Ebpf, name: &str) -> Result<&'a mut T>
where
    &'a mut T: TryFrom<&'a mut Program, Error = ProgramError>,
{
    let program = programs.program_mut(name);
    Ok(program.with_context(|| format!("the eBPF object has no program {name}"))?.try_into()?)
}

const REQUEST_XDP: &str = "sg_request_xdp";
const REQUEST_TC: &str = "sg_request_tc";
const REPLY_TC: &str = "sg_reply_tc";
const REFRESH: Duration = Duration::from_secs(1);
