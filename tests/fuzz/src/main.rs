//! The fuzz target. The first byte chooses the decoder.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    match input {
        [choice, bytes @ ..] if choice % 3 == 0 => _ = cmde_fuzz::frame(bytes),
        [choice, bytes @ ..] if choice % 3 == 1 => _ = cmde_fuzz::image(bytes),
        [_, bytes @ ..] => _ = cmde_fuzz::log(bytes),
        [] => {}
    }
});
