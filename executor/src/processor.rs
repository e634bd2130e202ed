//! Hiding a processor's features from a rank, so that its image can run where they are missing.

use cmde_protocol::cpu::Features;

/// Those that glibc chooses its functions by, under our names and its own.
const GLIBC: [(&str, &str); 20] = [
    ("ssse3", "SSSE3"),
    ("sse4.1", "SSE4_1"),
    ("sse4.2", "SSE4_2"),
    ("avx", "AVX"),
    // `memcpy` is chosen by this alone.
    ("avx", "AVX_Fast_Unaligned_Load"),
    ("avx2", "AVX2"),
    ("bmi1", "BMI1"),
    ("bmi2", "BMI2"),
    ("fma", "FMA"),
    ("fma4", "FMA4"),
    ("lzcnt", "LZCNT"),
    ("movbe", "MOVBE"),
    ("rtm", "RTM"),
    ("xsave", "XSAVE"),
    ("xsavec", "XSAVEC"),
    ("avx512f", "AVX512F"),
    ("avx512bw", "AVX512BW"),
    ("avx512cd", "AVX512CD"),
    ("avx512dq", "AVX512DQ"),
    ("avx512vl", "AVX512VL"),
];

/// For each level: OpenBLAS's kernels, MKL's, and what lies above it in the words of NumPy 1 and 2.
const LIBRARIES: [(&str, &str, &str, &str); 4] = [
    ("x86-64-v4", "SkylakeX", "AVX512", "AVX512_CLX AVX512_CNL AVX512_ICL AVX512_SPR"),
    ("x86-64-v3", "Haswell", "AVX2", "X86_V4 AVX512F AVX512CD AVX512_KNL AVX512_KNM AVX512_SKX"),
    ("x86-64-v2", "Nehalem", "SSE4_2", "X86_V3 AVX F16C FMA3 AVX2"),
    ("x86-64", "Prescott", "SSE4_2", ""),
];

/// The variables that have libraries use no more of `host` than `offered`.
pub fn masks(host: Features, offered: Features) -> Vec<(&'static str, String)> {
    let hidden = host.without(offered);
    let mut masks = Vec::new();
    let known = GLIBC.iter().filter(|(ours, _)| hidden.has(ours));
    let names = Vec::from_iter(known.map(|(_, name)| format!("-{name}")));
    if !names.is_empty() {
        masks.push(("GLIBC_TUNABLES", format!("glibc.cpu.hwcaps={}", names.join(","))));
    }
    // Binding a function later would save the registers of a larger processor in too little room.
    if !offered.has("xsavec") {
        masks.push(("LD_BIND_NOW", "1".into()));
    }
    let is_vector =
        |name: &str| ["avx", "amx", "fma", "sse4."].iter().any(|kind| name.starts_with(kind));
    let place = LIBRARIES.iter().position(|(level, ..)| *level == offered.level());
    if let Some(place) = place.filter(|_| hidden.names().into_iter().any(is_vector)) {
        let (_, blas, mkl, _) = LIBRARIES[place];
        let above: Vec<&str> = LIBRARIES[..=place].iter().map(|(.., above)| *above).collect();
        masks.extend([
            ("OPENBLAS_CORETYPE", blas.into()),
            ("MKL_ENABLE_INSTRUCTIONS", mkl.into()),
            ("NPY_DISABLE_CPU_FEATURES", above.join(" ")),
        ]);
    }
    masks
}
