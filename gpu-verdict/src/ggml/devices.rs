//! ggml's devices, one property at a time.
//!
//! The bindings' own list asks every GPU for its free memory. That makes a CUDA context on each,
//! which takes hundreds of megabytes from the inference server.

use std::ffi::CStr;
use std::sync::LazyLock;

use llama_cpp_sys_2 as sys;

/// A device's place in ggml's registry, which is filled once and never changes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Handle(usize);

impl Handle {
    pub(crate) fn cpu() -> Option<Self> {
        Self::all().find(|device| device.kind() == sys::GGML_BACKEND_DEVICE_TYPE_CPU)
    }

    /// Integrated GPUs, such as a Jetson's, count too.
    pub(crate) fn gpus() -> Vec<Self> {
        let kinds = [sys::GGML_BACKEND_DEVICE_TYPE_GPU, sys::GGML_BACKEND_DEVICE_TYPE_IGPU];
        Self::all().filter(|device| kinds.contains(&device.kind())).collect()
    }

    pub(crate) fn index(self) -> usize {
        self.0
    }

    pub(crate) fn name(self) -> String {
        let device = self.raw();
        // SAFETY: the device is registered, and both strings are NUL-terminated and live as long.
        let [name, description] = unsafe {
            [sys::ggml_backend_dev_name(device), sys::ggml_backend_dev_description(device)]
                .map(|text| CStr::from_ptr(text).to_string_lossy())
        };
        format!("{name} ({description})")
    }

    /// Returns the bytes that are free, and the total. On a GPU this makes a CUDA context.
    pub(crate) fn memory(self) -> (u64, u64) {
        let mut free = 0;
        let mut total = 0;
        // SAFETY: the device is registered, and both pointers are valid for the call.
        unsafe { sys::ggml_backend_dev_memory(self.raw(), &mut free, &mut total) };
        (free as u64, total as u64)
    }

    /// Returns the PCI address of CUDA's GPU of this number, without making a context on it.
    #[cfg(feature = "cuda")]
    pub(crate) fn pci_address(number: usize) -> Option<String> {
        use std::ffi::c_int;
        unsafe extern "C" {
            fn cudaDeviceGetPCIBusId(address: *mut u8, length: c_int, device: c_int) -> c_int;
        }
        let mut address = [0; 32];
        // SAFETY: it writes at most the given length, and fails if there is no such GPU.
        let status = unsafe { cudaDeviceGetPCIBusId(address.as_mut_ptr(), 32, number as c_int) };
        let address = CStr::from_bytes_until_nul(&address).ok().filter(|_| status == 0)?;
        Some(address.to_string_lossy().into_owned())
    }

    #[cfg(not(feature = "cuda"))]
    pub(crate) fn pci_address(_number: usize) -> Option<String> {
        None
    }

    pub(super) fn raw(self) -> sys::ggml_backend_dev_t {
        // SAFETY: a handle is made only for an index below the registry's count.
        unsafe { sys::ggml_backend_dev_get(self.0) }
    }

    fn all() -> impl Iterator<Item = Self> {
        // SAFETY: it has no precondition.
        (0..unsafe { sys::ggml_backend_dev_count() }).map(Self)
    }

    fn kind(self) -> sys::ggml_backend_dev_type {
        // SAFETY: the device is registered.
        unsafe { sys::ggml_backend_dev_type(self.raw()) }
    }
}

/// Names the widest instruction set that llama.cpp was built to use.
pub(crate) fn simd() -> &'static str {
    static WIDEST: LazyLock<&str> = LazyLock::new(|| {
        // SAFETY: it returns a NUL-terminated string, valid until the next call; this is the only one.
        let all = unsafe { CStr::from_ptr(sys::llama_print_system_info()) }.to_string_lossy();
        let is_on = |name: &&str| all.contains(&format!(" {name} = 1"));
        ["AVX512", "AVX2", "AVX", "NEON"].into_iter().find(is_on).unwrap_or("no SIMD")
    });
    &WIDEST
}
