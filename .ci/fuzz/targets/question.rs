#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| rungpu_runtime::fuzz::question(input));
