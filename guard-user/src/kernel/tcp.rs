//! Other processes' TCP sockets.

use std::fs;
use std::io::{self, Read};
use std::net::{IpAddr, SocketAddr};

use socket2::{Domain, Socket, Type};

pub(crate) struct Entry {
    pub(crate) local: SocketAddr,
    pub(crate) remote: SocketAddr,
    pub(crate) is_listening: bool,
    pub(crate) inode: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Listener {
    pub(crate) port: u16,
    /// The kernel gives each socket this number, and never gives it to another.
    pub(crate) cookie: u64,
}

pub(super) struct Identity {
    pub(super) cookie: u64,
    /// It is 0 unless a process has the socket open.
    pub(super) inode: u64,
}

/// An `inet_diag_msg`.
type Message = [u8; 72];

impl Identity {
    fn of(found: &Message) -> Self {
        let word =
            |at: usize| u64::from(u32::from_ne_bytes(std::array::from_fn(|byte| found[at + byte])));
        Self { cookie: word(44) | word(48) << 32, inode: word(68) }
    }
}

/// Lists the sockets that listen or can send, in the namespace of a process id or `thread-self`.
pub(crate) fn sockets(process: &str) -> Vec<Entry> {
    let entry = |line: &str| {
        let [_, local, remote, state, _, _, _, _, _, inode, ..] =
            line.split_whitespace().collect::<Vec<_>>()[..]
        else {
            return None;
        };
        // The states are ESTABLISHED, CLOSE_WAIT and LISTEN.
        let is_listening = ["01", "08", "0A"].iter().position(|code| *code == state)? == 2;
        Some(Entry {
            local: address(local)?,
            remote: address(remote)?,
            is_listening,
            inode: inode.parse().ok()?,
        })
    };
    let tables = ["tcp", "tcp6"]
        .map(|name| fs::read_to_string(format!("/proc/{process}/net/{name}")).unwrap_or_default());
    tables.iter().flat_map(|table| table.lines()).filter_map(entry).collect()
}

/// Lists the listeners of this thread's namespace.
pub(crate) fn listeners() -> io::Result<Vec<Listener>> {
    let mut listeners = Vec::new();
    for family in [libc::AF_INET, libc::AF_INET6] {
        for found in diagnose(FIND, libc::NLM_F_DUMP, family, 1 << LISTEN, &[0; 48])? {
            let cookie = Identity::of(&found).cookie;
            listeners.push(Listener { port: u16::from_be_bytes([found[4], found[5]]), cookie });
        }
    }
    Ok(listeners)
}

/// Resets a connection of this thread's namespace.
pub(super) fn destroy(Entry { local, remote, .. }: &Entry) -> io::Result<()> {
    match identify(*local, *remote)? {
        Some(Identity { cookie, .. }) => ask(DESTROY, (*local, *remote), cookie).map(drop),
        None => Ok(()),
    }
}

/// Finds a connection's socket in this thread's namespace, unless it has ended.
pub(super) fn identify(local: SocketAddr, remote: SocketAddr) -> io::Result<Option<Identity>> {
    let found = ask(FIND, (local, remote), u64::MAX)?;
    // For a connection that has just ended the kernel gives the listener.
    Ok(found.filter(|found| found[1] != LISTEN).map(|found| Identity::of(&found)))
}

fn ask(
    operation: u16,
    (local, remote): (SocketAddr, SocketAddr),
    cookie: u64,
) -> io::Result<Option<Message>> {
    let octets = |address: SocketAddr| match address.ip() {
        IpAddr::V4(ip) => [&ip.octets()[..], &[0; 12]].concat(),
        IpAddr::V6(ip) => ip.octets().to_vec(),
    };
    let family = if local.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 };
    let ports = [local.port(), remote.port()].map(u16::to_be_bytes).concat();
    let cookie = [cookie as u32, (cookie >> 32) as u32].map(u32::to_ne_bytes).concat();
    let id = [&ports, &octets(local), &octets(remote), &[0; 4][..], &cookie].concat();
    match diagnose(operation, libc::NLM_F_ACK, family, u32::MAX, &id) {
        Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESTALE)) => Ok(None),
        result => Ok(result?.pop()),
    }
}

/// Sends an `inet_diag_req_v2`, and returns each `inet_diag_msg`.
fn diagnose(
    operation: u16,
    flags: i32,
    family: i32,
    states: u32,
    socket_id: &[u8],
) -> io::Result<Vec<Message>> {
    const HEADER: usize = 16;
    let request: [&[u8]; 7] = [
        &72_u32.to_ne_bytes(),
        &operation.to_ne_bytes(),
        &((libc::NLM_F_REQUEST | flags) as u16).to_ne_bytes(),
        &[0; 8],
        &[family as u8, libc::IPPROTO_TCP as u8, 0, 0],
        &states.to_ne_bytes(),
        socket_id,
    ];
    let socket = Socket::new(
        Domain::from(libc::AF_NETLINK),
        Type::DGRAM,
        Some(libc::NETLINK_SOCK_DIAG.into()),
    )?;
    socket.send(&request.concat())?;
    let mut found = Vec::new();
    let mut buffer = [0; 32 * 1024];
    loop {
        let length = (&socket).read(&mut buffer)?;
        let mut rest = &buffer[..length];
        while let Some(start) = rest.first_chunk::<{ HEADER + 4 }>() {
            let word = |at: usize| i32::from_ne_bytes(std::array::from_fn(|byte| start[at + byte]));
            // The last message has an error's code, or 0.
            if start[4..6] != FIND.to_ne_bytes() {
                return match word(HEADER) {
                    0.. => Ok(found),
                    code => Err(io::Error::from_raw_os_error(-code)),
                };
            }
            found.extend(rest[HEADER..].first_chunk());
            rest = rest.get((word(0) as usize).max(HEADER).next_multiple_of(4)..).unwrap_or(&[]);
        }
    }
}

/// Parses an address's words in the machine's byte order, a colon and the port, all in hex.
fn address(text: &str) -> Option<SocketAddr> {
    let (words, port) = text.split_once(':')?;
    let word =
        |at: usize| Some(u32::from_str_radix(words.get(at..at + 8)?, 16).ok()?.to_ne_bytes());
    let bytes = (0..words.len()).step_by(8).map(word).collect::<Option<Vec<_>>>()?.concat();
    let ip = <[u8; 4]>::try_from(&bytes[..])
        .map(IpAddr::from)
        .or(<[u8; 16]>::try_from(&bytes[..]).map(IpAddr::from));
    Some(SocketAddr::new(ip.ok()?, u16::from_str_radix(port, 16).ok()?))
}

const FIND: u16 = 20;
const DESTROY: u16 = 21;
const LISTEN: u8 = 10;

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    #[test]
    fn listeners_are_listed_with_the_cookies_that_their_sockets_have() {
        let open = |_| socket2::Socket::from(TcpListener::bind("127.0.0.1:0").unwrap());
        // So many do not fit into one of the kernel's replies.
        let sockets = Vec::from_iter((0..400).map(open));
        let listed = super::listeners().unwrap();
        for socket in sockets {
            let port = socket.local_addr().unwrap().as_socket().unwrap().port();
            assert!(listed.contains(&super::Listener { port, cookie: socket.cookie().unwrap() }));
        }
    }

    #[test]
    fn closing_a_connection_that_has_ended_spares_the_listener() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let local = listener.local_addr().unwrap();
        let remote = ([127, 0, 0, 1], 9).into();
        super::destroy(&super::Entry { local, remote, is_listening: false, inode: 0 }).unwrap();
        TcpStream::connect(local).unwrap();
    }
}
