//! Memory that two processes share.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicU64;

use memmap2::{MmapOptions, MmapRaw};
use rustix::fs::{
    MemfdFlags, SealFlags, fcntl_add_seals, fcntl_get_seals, fstat, ftruncate, memfd_create,
};

pub(crate) struct Region(MmapRaw);

impl Region {
    /// Creates a file of zeroed words whose size nobody can change.
    pub(crate) fn create(words: usize) -> io::Result<OwnedFd> {
        let file =
            memfd_create("streamguard-verdict", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        ftruncate(&file, words as u64 * 8)?;
        fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok(file)
    }

    /// Maps a sealed file. The peer could truncate an unsealed one, and a read would raise SIGBUS.
    pub(crate) fn map(file: &OwnedFd, words: usize) -> io::Result<Self> {
        if !fcntl_get_seals(file)?.contains(SealFlags::SHRINK)
            || fstat(file)?.st_size != words as i64 * 8
        {
            return Err(io::Error::other("the shared memory is unsealed, or of another size"));
        }
        MmapOptions::new().len(words * 8).map_raw(file).map(Self)
    }

    pub(crate) fn words(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is page-aligned, writable, as long as the slice, and lives as long as
        // `self`; the seal keeps its pages. Any bits are a valid `AtomicU64`, and this process
        // touches them only atomically.
        unsafe { std::slice::from_raw_parts(self.0.as_ptr().cast(), self.0.len() / 8) }
    }
}
