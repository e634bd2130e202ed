//! The exported names. One library serves every face, since it is loaded before anyone can know which the
//! program needs. So each name is an entry point, which finds its function at its first call.

use std::ffi::{CStr, c_char};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Release;

use super::choice::{self, Face};
use super::fortran::provider;
use super::listing::Search;
use super::{fortran, mpich, open_mpi};

/// Each jumps to the address in its slot. While that is zero, it goes to [`bind_and_jump`] with the slot
/// in `r10` and its name in `r11`, which hold no arguments.
macro_rules! entry_points {
    ($($name:expr),*) => {$(
        #[cfg(cmde_exports)]
        const _: () = {
            #[unsafe(export_name = $name)]
            #[unsafe(naked)]
            extern "C" fn entry_point() {
                std::arch::naked_asm!(
                    ".pushsection .bss.cmde_slots, \"aw\", @nobits",
                    ".balign 8",
                    "2: .zero 8",
                    ".popsection",
                    "mov r11, [rip + 2b]",
                    "test r11, r11",
                    "jz 3f",
                    "jmp r11",
                    "3: lea r10, [rip + 2b]",
                    "lea r11, [rip + 4f]",
                    "jmp {}",
                    concat!("4: .asciz \"", $name, "\""),
                    sym $crate::abi::binding::bind_and_jump,
                )
            }
        };
    )*};
}

/// Keeps every register that may hold an argument, since the function's type is not known here.
#[allow(dead_code)]
#[unsafe(naked)]
pub(super) extern "C" fn bind_and_jump() {
    std::arch::naked_asm!(
        ".irp register, rdi, rsi, rdx, rcx, r8, r9, rax",
        "push \\register",
        ".endr",
        "sub rsp, 128",
        ".irp number, 0, 1, 2, 3, 4, 5, 6, 7",
        "movups [rsp + 16 * \\number], xmm\\number",
        ".endr",
        "mov rdi, r10",
        "mov rsi, r11",
        "mov rdx, [rsp + 128 + 7 * 8]",
        "call {}",
        "mov r11, rax",
        ".irp number, 0, 1, 2, 3, 4, 5, 6, 7",
        "movups xmm\\number, [rsp + 16 * \\number]",
        ".endr",
        "add rsp, 128",
        ".irp register, rax, r9, r8, rcx, rdx, rsi, rdi",
        "pop \\register",
        ".endr",
        "jmp r11",
        sym bind,
    )
}

extern "C" fn bind(slot: &AtomicUsize, name: *const c_char, caller: usize) -> usize {
    // SAFETY: an entry point gives its own name.
    let name = unsafe { CStr::from_ptr(name) }.to_str().expect("the names are ASCII");
    let (address, is_for_good) = match fortran::name_in_table(name) {
        Some(in_table) => in_fortran(name, in_table, caller),
        None => in_c(name.strip_prefix('P').unwrap_or(name)),
    };
    let Some(address) = address else {
        choice::refuse(format_args!("{name} is no part of the MPI that this program is built for"))
    };
    if is_for_good {
        slot.store(address, Release);
    }
    address
}

/// Also returns whether the face is settled. Until it is, a library that needs either may yet be loaded.
fn in_c(name: &str) -> (Option<usize>, bool) {
    let initializes = matches!(name, "MPI_Init" | "MPI_Init_thread" | "MPI_Session_init");
    let face = choice::face().or(initializes.then_some(Face::Mpich)).map(choice::settle);
    let mut search = Search::new(name);
    match face {
        Some(Face::OpenMpi) => open_mpi::search(&mut search),
        Some(Face::Mpich) | None => mpich::list(&mut search),
    }
    (search.found, face.is_some())
}

fn in_fortran(name: &'static str, in_table: &str, caller: usize) -> (Option<usize>, bool) {
    let ours = || {
        choice::settle(Face::OpenMpi);
        choice::refuse_mixtures();
        let mut search = Search::new(in_table);
        fortran::search(&mut search);
        search.found
    };
    provider::find(name, caller, ours)
}
