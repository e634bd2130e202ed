use std::sync::atomic::Ordering::Acquire;

use super::prelude::*;
use crate::abi::choice;
use crate::abi::glibc::clocks;
use crate::mpi::attribute::{self, Form};
use crate::mpi::communicator::sessions::MpiSession;
use crate::mpi::environment::errhandler;
use crate::mpi::environment::{self, ThreadLevel};
use crate::mpi::file::{self, File};
use crate::mpi::one_sided::Window;
use crate::mpi::{Blame, runtime};
use crate::sys::memory;

type NewErrhandler = New<errhandler::Errhandler>;

/// Comes before `MPI_Init`, and before each session.
pub fn prepare(mpi: Mpi) {
    // A panic cannot unwind into C, and the state that it leaves cannot be trusted.
    std::panic::set_hook(Box::new(|panic| {
        errors::die("libmpi", &error!(Internal, "this is a bug in cmde: {panic}"))
    }));
    choice::refuse_mixtures();
    mpi.is_lenient.set(IS_LENIENT);
    face::tell_fortran_of_marks();
}

/// Every communicator has these, a session's too.
pub fn fix_attributes(mpi: Mpi) {
    let (world, last_class) = (mpi.endpoint().mailbox.world(), codes().last_class());
    let attributes = [
        (MPI_TAG_UB, i32::MAX),
        (MPI_HOST, MPI_PROC_NULL),
        (MPI_IO, MPI_ANY_SOURCE),
        (MPI_WTIME_IS_GLOBAL, 0),
        (MPI_UNIVERSE_SIZE, world.universe_size as i32),
        (MPI_LASTUSEDCODE, last_class),
        (MPI_APPNUM, world.application as i32),
    ];
    for (key, value) in attributes.into_iter().chain(OWN_ATTRIBUTES) {
        attribute::fix(mpi, &mpi.world(), face::key(key), value.into(), Form::Integer);
    }
}

/// Returns the level of thread support that is provided.
pub fn initialize(mpi: Mpi, required: i32) -> Result<i32> {
    ensure!(!runtime::INITIALIZED.load(Acquire), Other, "MPI has been initialized before");
    prepare(mpi);
    let level = match required {
        ..=MPI_THREAD_SINGLE => ThreadLevel::Single,
        MPI_THREAD_FUNNELED => ThreadLevel::Funneled,
        MPI_THREAD_SERIALIZED => ThreadLevel::Serialized,
        _ => ThreadLevel::Multiple,
    };
    environment::initialize(mpi, level)?;
    fix_attributes(mpi);
    Ok(level.number())
}

fn info_key(key: Vec<u8>) -> Result<Vec<u8>> {
    let fits = (1..=LONGEST_INFO_KEY).contains(&key.len());
    ensure!(fits, InfoKey, "a key must have 1 to {LONGEST_INFO_KEY} characters");
    Ok(key)
}

/// Stores the result of a call that takes no lock unless it fails.
fn tell(function: &str, place: Out<i32>, value: impl Into<i32>) -> i32 {
    match place.set_if_valid(value.into()) {
        Ok(()) => MPI_SUCCESS,
        Err(error) => errors::call(function, When::Always, &|_| Err(error.clone()), &|_| None),
    }
}

macro_rules! errhandlers {
    ($all:ident: $($kind:ty, $function:ty: $create:ident $($set:ident $get:ident)? $(, $call:ident)?;)*) => {$(
        functions! { $all, mpi, Always:
            $create(function: $function, errhandler: NewErrhandler)
                = errhandler::create::<$kind>(UserHandler::new::<$kind>(function)?) => errhandler;
        }
        functions! { $all, mpi, Initialized:
            $(
                $set(owner: Valid<$kind>, errhandler: Errhandler) = errhandler::set(&owner, errhandler)?;
                $get(owner: Valid<$kind>, errhandler: NewErrhandler) = errhandler::get(mpi, &owner) => errhandler;
            )?
            $($call(owner: Valid<$kind>, code: i32) = errors::raise_code(mpi, stringify!($call), Blame::of(&owner), code);)?
        }
    )*};
}

pub fn list(all: &mut impl Listing) {
    unlocked! { all:
        MPI_Wtime() -> f64 as "double" = clocks::wtime();
        MPI_Wtick() -> f64 as "double" = 1e-9;
        MPI_Initialized(flag: Out<i32>) -> i32 as "int" = tell("MPI_Initialized", flag, runtime::INITIALIZED.load(Acquire));
        MPI_Finalized(flag: Out<i32>) -> i32 as "int" = tell("MPI_Finalized", flag, runtime::FINALIZED.load(Acquire));
        MPI_Query_thread(level: Out<i32>) -> i32 as "int" = tell("MPI_Query_thread", level, environment::thread_level().number());
        MPI_Is_thread_main(flag: Out<i32>) -> i32 as "int" = tell("MPI_Is_thread_main", flag, runtime::is_logged_thread());
        MPI_Abort(_comm: Comm, code: i32) -> i32 as "int" = runtime::abort(code);
        MPI_Pcontrol(_level: Variadic) -> i32 as "int" = MPI_SUCCESS;
        MPIX_Query_cuda_support() -> i32 as "int" = 0;
        MPIX_Query_hip_support() -> i32 as "int" = 0;
        MPIX_Query_rocm_support() -> i32 as "int" = 0;
        MPIX_Query_ze_support() -> i32 as "int" = 0;
    }
    errhandlers! { all:
        Communicator, CommHandler:
            MPI_Comm_create_errhandler MPI_Comm_set_errhandler MPI_Comm_get_errhandler, MPI_Comm_call_errhandler;
        Communicator, CommHandler: MPI_Errhandler_create MPI_Errhandler_set MPI_Errhandler_get;
        Window, WinHandler: MPI_Win_create_errhandler MPI_Win_set_errhandler MPI_Win_get_errhandler, MPI_Win_call_errhandler;
        MpiSession, SessionHandler:
            MPI_Session_create_errhandler MPI_Session_set_errhandler MPI_Session_get_errhandler, MPI_Session_call_errhandler;
        File, FileHandler: MPI_File_create_errhandler;
    }
    functions! { all, mpi, Initialized:
        MPI_Finalize() = environment::finalize(mpi)?;
        MPI_Get_processor_name(name: Text, length: Out<i32>)
            = name.set(&environment::processor_name(mpi), MPI_MAX_PROCESSOR_NAME as usize)? => length;
        MPI_Get_hw_resource_info(info: New<Info>) = Info::default() => info;
        MPI_File_set_errhandler(file: Handle<File>, errhandler: Errhandler) = file::set_errhandler(mpi, file, errhandler)?;
        MPI_File_get_errhandler(file: Handle<File>, errhandler: NewErrhandler) = file::get_errhandler(mpi, file)? => errhandler;
        MPI_File_call_errhandler(file: Handle<File>, code: i32) = {
            let blame = Blame { owner: file.place, errhandler: file::get_errhandler(mpi, file)? };
            errors::raise_code(mpi, "MPI_File_call_errhandler", Some(blame), code)
        };
    }
    functions! { all, mpi, Always:
        MPI_Init(argc: List<Int>, argv: Argv) = initialize(mpi, MPI_THREAD_SINGLE).map(drop)?;
        MPI_Init_thread(argc: List<Int>, argv: Argv, required: i32, provided: Out<i32>)
            = initialize(mpi, required)? => provided;
        MPI_Get_version(version: Out<i32>, subversion: Out<i32>) = (MPI_VERSION, MPI_SUBVERSION) => (version, subversion);
        MPI_Get_library_version(version: Text, length: Out<i32>)
            = version.set(LIBRARY_VERSION.as_bytes(), MPI_MAX_LIBRARY_VERSION_STRING as usize)? => length;
        // -1 says that this is not the standard ABI of MPI 5.
        MPI_Abi_get_version(major: Out<i32>, minor: Out<i32>) = (-1i32, -1i32) => (major, minor);
        MPI_Abi_get_info(info: New<Info>) = Id::NULL => info;
        MPI_Abi_get_fortran_info(info: New<Info>) = Id::NULL => info;
        MPIX_GPU_query_support(gpu: i32, is_supported: Out<i32>) = false => is_supported;
        MPI_Alloc_mem(size: Aint, info: Hints, base: PointerOut) = environment::allocate(size, false)? => base;
        MPI_Free_mem(base: Output) = memory::free(base);

        MPI_Status_f2f08(from: In<Fint>, to: Out<Status08>) = to.as_status().set(from.as_status().get());
        MPI_Status_f082f(from: In<Status08>, to: Out<Fint>) = to.as_status().set(from.as_status().get());

        MPI_Errhandler_free(errhandler: Freed<errhandler::Errhandler>) = mpi.errhandlers.free_any(errhandler.id())? => errhandler;
        MPI_Error_class(code: i32, errorclass: Out<i32>) = codes().class(code)? => errorclass;
        MPI_Error_string(code: i32, string: Text, length: Out<i32>)
            = string.set(&codes().string(code)?, MPI_MAX_ERROR_STRING as usize)? => length;
        MPI_Add_error_class(errorclass: Out<i32>) = errors::add(mpi, None)? => errorclass;
        MPI_Add_error_code(errorclass: i32, code: Out<i32>) = errors::add(mpi, Some(errorclass))? => code;
        MPI_Add_error_string(code: i32, string: Str) = codes().set_meaning(code, Some(string))?;
        MPI_Remove_error_class(errorclass: i32) = errors::remove(mpi, errorclass, true)?;
        MPI_Remove_error_code(code: i32) = errors::remove(mpi, code, false)?;
        MPI_Remove_error_string(code: i32) = codes().set_meaning(code, None)?;

        MPI_Info_create(info: New<Info>) = Info::default() => info;
        MPI_Info_create_env(argc: i32, argv: Words, info: New<Info>)
            = environment::description(mpi, environment::thread_level()) => info;
        MPI_Info_dup(info: Valid<Info>, copy: New<Info>) = Info::clone(&info) => copy;
        MPI_Info_free(info: Freed<Info>) = mpi.infos.free(info.id())? => info;
        MPI_Info_set(info: Valid<Info>, key: Str, value: Str) = {
            ensure!(value.len() <= LONGEST_INFO_VALUE, InfoValue, "a value may have {LONGEST_INFO_VALUE} characters");
            info.set(info_key(key)?, value)
        };
        MPI_Info_delete(info: Valid<Info>, key: Str) = info.delete(&info_key(key)?)?;
        MPI_Info_get(info: Valid<Info>, key: Str, length: i32, value: Text, flag: Out<i32>) = {
            ensure!(length >= 0, Argument, "the length is {length}, and must not be negative");
            info.get(&info_key(key)?).map(|found| value.set(&found, length as usize + 1)).transpose()?.is_some()
        } => flag;
        MPI_Info_get_string(info: Valid<Info>, key: Str, length: InOut<i32>, value: Text, flag: Out<i32>)
            = info.get(&info_key(key)?).map(|found| value.set_with_length(&found, length)).transpose()?.is_some() => flag;
        MPI_Info_get_valuelen(info: Valid<Info>, key: Str, length: Out<i32>, flag: Out<i32>)
            = info.get(&info_key(key)?).map(|value| length.set(value.len() as i32)).is_some() => flag;
        MPI_Info_get_nkeys(info: Valid<Info>, count: Out<i32>) = info.keys() => count;
        MPI_Info_get_nthkey(info: Valid<Info>, n: i32, key: Text)
            = key.set(&info.nth_key(n)?, LONGEST_INFO_KEY + 1).map(drop)?;
    }
}
