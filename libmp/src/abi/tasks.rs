//! The function of `cmde.h`.

use std::ffi::{CStr, CString, c_char, c_int, c_uint, c_void};

use cmde_protocol::job::exit_status;
use cmde_task_list::{Error, Options, spawn_cmde};

#[repr(C)]
pub struct CTask {
    index: usize,
    label: *const c_char,
    seed: c_uint,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct COptions {
    cores_per_task: c_uint,
    tasks_per_group: c_uint,
    groups_at_once: c_uint,
    reserved: [c_uint; 13],
}

/// # Safety
/// `labels` is null or has `count` strings, `options` is null or readable, and `function` takes `data`.
#[cfg_attr(cmde_exports, unsafe(no_mangle))]
#[allow(dead_code)]
pub unsafe extern "C" fn cmde_run_tasks(
    count: usize,
    labels: *const *const c_char,
    function: Option<unsafe extern "C" fn(*const CTask, *mut c_void) -> c_int>,
    data: *mut c_void,
    options: *const COptions,
) -> c_int {
    let Some(function) = function else {
        eprintln!("cmde: cmde_run_tasks needs a function, not NULL");
        return exit_status::USAGE;
    };
    // SAFETY: as the caller has promised. What it has printed goes before the tasks' output.
    let given = unsafe {
        libc::fflush(std::ptr::null_mut());
        options.as_ref().copied().unwrap_or_default()
    };
    let label = |index: usize| {
        // SAFETY: as the caller has promised.
        let text = unsafe {
            let first = labels.as_ref().and_then(|_| (*labels.add(index)).as_ref());
            first.map(|first| CStr::from_ptr(first))
        };
        text.map_or(index.to_string(), |text| text.to_string_lossy().into_owned())
    };
    let mut options = Options::default();
    options.cores_per_task = given.cores_per_task.max(1);
    options.tasks_per_group = given.tasks_per_group.max(1);
    options.groups_at_once = Some(given.groups_at_once).filter(|&most| most > 0);
    let outcome = cmde_task_list::run((0..count).map(label), &options, spawn_cmde, |task| {
        let label = CString::new(task.label)?;
        let task = CTask { index: task.index, label: label.as_ptr(), seed: task.seed };
        // SAFETY: as the caller has promised.
        match unsafe { function(&task, data) } {
            0 => Ok(()),
            status => Err(format!("it returned {status}").into()),
        }
    });
    match outcome {
        Ok(()) => 0,
        Err(Error::Failed { status }) => status,
        Err(error) => {
            eprintln!("cmde: {error}");
            exit_status::GAVE_UP
        }
    }
}
