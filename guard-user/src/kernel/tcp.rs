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

/// Resets a connection of this thread's namespace.
pub(super) fn destroy(connection: &Entry) -> io::Result<()> {
    const FIND: u16 = 20;
    const DESTROY: u16 = 21;
    const LISTEN: u8 = 10;
    // For a connection that has just ended the kernel takes the listener. The cookie prevents that.
    match diagnose(FIND, connection, &[0xff; 8])? {
        Some(found) if found[17] != LISTEN => diagnose(DESTROY, connection, &found[60..]).map(drop),
        _ => Ok(()),
    }
}

/// Gives the kernel's `inet_diag_msg` up to its cookie, unless there is none.
fn diagnose(
    operation: u16,
    Entry { local, remote, .. }: &Entry,
    cookie: &[u8],
) -> io::Result<Option<[u8; 68]>> {
    let octets = |address: &SocketAddr| match address.ip() {
        IpAddr::V4(ip) => [&ip.octets()[..], &[0; 12]].concat(),
        IpAddr::V6(ip) => ip.octets().to_vec(),
    };
    let family = if local.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 };
    // The request is a `nlmsghdr`, and an `inet_diag_req_v2` for any state and interface.
    let request: [&[u8]; 12] = [
        &72_u32.to_ne_bytes(),
        &operation.to_ne_bytes(),
        &((libc::NLM_F_REQUEST | libc::NLM_F_ACK) as u16).to_ne_bytes(),
        &[0; 8],
        &[family as u8, libc::IPPROTO_TCP as u8, 0, 0],
        &[0xff; 4],
        &local.port().to_be_bytes(),
        &remote.port().to_be_bytes(),
        &octets(local),
        &octets(remote),
        &[0; 4],
        cookie,
    ];
    let socket = Socket::new(
        Domain::from(libc::AF_NETLINK),
        Type::DGRAM,
        Some(libc::NETLINK_SOCK_DIAG.into()),
    )?;
    socket.send(&request.concat())?;
    let mut reply = [0; 68];
    if (&socket).read(&mut reply)? == reply.len() && reply[4..6] == operation.to_ne_bytes() {
        return Ok(Some(reply));
    }
    match -i32::from_ne_bytes([reply[16], reply[17], reply[18], reply[19]]) {
        0 | libc::ENOENT | libc::ESTALE => Ok(None),
        code => Err(io::Error::from_raw_os_error(code)),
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

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    #[test]
    fn closing_a_connection_that_has_ended_spares_the_listener() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let local = listener.local_addr().unwrap();
        let remote = ([127, 0, 0, 1], 9).into();
        super::destroy(&super::Entry { local, remote, is_listening: false, inode: 0 }).unwrap();
        TcpStream::connect(local).unwrap();
    }
}
