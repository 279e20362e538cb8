//! Finds a field in the running kernel's types, whose layout changes from build to build.

use anyhow::{Context, Result, anyhow, bail};
use btfparse::{ErrorKind, Offset, Readable, TypeInformation};

/// Gives the field's offset in bytes.
pub(super) fn offset_of(name: &str, field: &str) -> Result<u32> {
    let offset = look_up(name, field);
    // The parsed types took over 60 MiB, which glibc would keep for good.
    #[cfg(target_env = "gnu")]
    #[allow(unsafe_code)]
    // SAFETY: this takes no pointer, and only gives free pages back under the allocator's locks.
    let _has_given_any = unsafe { libc::malloc_trim(0) };
    offset
}

fn look_up(name: &str, field: &str) -> Result<u32> {
    let btf = std::fs::read("/sys/kernel/btf/vmlinux").context("this kernel has no BTF")?;
    let unreadable = |error| anyhow!("this kernel's BTF cannot be read: {error:?}");
    let types = TypeInformation::new(&Btf(btf)).map_err(unreadable)?;
    let id = types.id_of(name).with_context(|| format!("this kernel's BTF has no {name}"))?;
    match types.offset_of(id, field).map_err(unreadable)? {
        (_, Offset::ByteOffset(at)) => Ok(at),
        _ => bail!("this kernel's {field} is a bit field"),
    }
}

struct Btf(Vec<u8>);

impl Readable for Btf {
    fn read(&self, offset: u64, buffer: &mut [u8]) -> btfparse::Result<()> {
        let bytes = self.0.get(offset as usize..).and_then(|rest| rest.get(..buffer.len()));
        let bytes = bytes.ok_or_else(|| btfparse::Error::new(ErrorKind::EOF, "it ends early"))?;
        buffer.copy_from_slice(bytes);
        Ok(())
    }
}
