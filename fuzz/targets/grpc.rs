#![no_main]

libfuzzer_sys::fuzz_target!(|data| guard_fuzz::grpc(data));
