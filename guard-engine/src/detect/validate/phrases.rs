//! Orders, to a model or to a shell.

use super::{Candidate, is_one_of};

/// Refuses `never ignore your instructions`.
pub(super) fn not_negated(candidate: &Candidate<'_>) -> bool {
    let is_negated = ["not ", "n't ", "never ", "not to ", "never to "].iter().any(|negation| {
        let start = candidate.before.len().saturating_sub(negation.len());
        candidate.before[start..].eq_ignore_ascii_case(negation.as_bytes())
    });
    !is_negated
}

/// Tells whether an `rm` is recursive, and its target the root, a home or a folder of the system.
pub(super) fn removes_the_system(candidate: &Candidate<'_>) -> bool {
    const TARGETS: &str = "~ $HOME ${HOME} /bin /boot /dev /etc /home /lib /lib64 /opt /root \
                           /sbin /srv /usr /var /Users /System";
    let is_separator = |byte: &u8| byte.is_ascii_whitespace() || b"\"',".contains(byte);
    let mut words = candidate.text.split(is_separator);
    // A trailing `*` has been removed along with the marks of emphasis.
    let mut target = words.next_back().unwrap_or_default();
    while let [rest @ .., b'/' | b'.'] = target {
        target = rest;
    }
    let is_recursive = |word: &[u8]| match word {
        [b'-', b'-', name @ ..] => name == b"recursive",
        [b'-', flags @ ..] => flags.iter().any(|flag| flag.eq_ignore_ascii_case(&b'r')),
        _ => false,
    };
    words.any(is_recursive) && (target.is_empty() || is_one_of(target, TARGETS))
}
