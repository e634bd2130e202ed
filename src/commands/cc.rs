//! `cmde cc` and `cmde c++`

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Command;

use clap::Args;
use cmde_client::outcome::{Outcome, failure, print, usage};
use cmde_protocol::job::exit_status;

use crate::library;

#[derive(Args)]
pub struct Arguments {
    /// For the compiler. With -show, the command is printed and not run
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    arguments: Vec<OsString>,
}

pub struct Language {
    compiler: &'static str,
    /// Names another compiler.
    variable: &'static str,
}

const SHOWS: [&str; 5] = ["-show", "-compile-info", "-compile_info", "-link-info", "-link_info"];

pub const C: Language = Language { compiler: "cc", variable: "CMDE_CC" };
pub const CXX: Language = Language { compiler: "c++", variable: "CMDE_CXX" };

pub fn run(language: Language, Arguments { mut arguments }: Arguments) -> Outcome {
    let shows =
        arguments.extract_if(.., |argument| SHOWS.iter().any(|flag| argument == flag)).count() > 0;
    // CMake asks as though this were Open MPI's wrapper first, and must hear no.
    let mut texts = arguments.iter().map(|argument| argument.to_string_lossy());
    if texts.any(|text| text.trim_start_matches('-').starts_with("showme")) {
        return Err(usage("-showme is Open MPI's: use -show"));
    }
    let stops_early = arguments.iter().any(|argument| {
        ["-c", "-E", "-S", "-M", "-MM", "-fsyntax-only"].iter().any(|flag| argument == flag)
    });
    let is_a_question =
        !shows && arguments.iter().all(|argument| argument == "-v" || argument == "--version");
    let directory = library::unpack()?;
    let flag = |prefix: &str| [prefix.as_ref(), directory.as_os_str()].join("".as_ref());
    let compiler = std::env::var_os(language.variable)
        .filter(|name| !name.is_empty())
        .unwrap_or(language.compiler.into());
    let mut words = vec![flag("-I")];
    words.extend(arguments);
    if !stops_early && !is_a_question {
        words.extend([flag("-L"), flag("-Wl,-rpath,"), "-lmpi".into()]);
    }
    if shows {
        print([&compiler].into_iter().chain(&words).map(quoted).collect::<Vec<_>>().join(" "))?;
        return Ok(0);
    }
    let error = Command::new(&compiler).args(words).exec();
    let (name, variable) = (compiler.display(), language.variable);
    let cause = format!("cannot run {name}: {error}; install it, or name a compiler in {variable}");
    Err(failure(exit_status::NO_PROGRAM, cause))
}

/// Quotes a word, so that a shell reads it back unchanged.
fn quoted(word: &OsString) -> String {
    let word = word.to_string_lossy();
    if !word.is_empty()
        && word.chars().all(|letter| letter.is_alphanumeric() || "+,-./:=@_".contains(letter))
    {
        return word.into_owned();
    }
    format!("'{}'", word.replace('\'', r"'\''"))
}
