//! `cmde completions` and `cmde man`

use std::path::PathBuf;

use anyhow::Context;
use clap::{Args, Command};
use cmde_client::outcome::{Outcome, write_out};

#[derive(Args)]
pub struct Completions {
    shell: clap_complete::Shell,
}

pub fn completions(Completions { shell }: Completions, mut cmde: Command) -> Outcome {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut cmde, "cmde", &mut script);
    write_out(&mut std::io::stdout(), &script).map(|()| 0)
}

#[derive(Args)]
pub struct Man {
    /// Write a page for each command here, such as ~/.local/share/man/man1 [default: print the first]
    #[arg(long, value_name = "DIR")]
    to: Option<PathBuf>,
}

pub fn man(Man { to }: Man, cmde: Command) -> Outcome {
    let Some(directory) = to else {
        let mut page = Vec::new();
        clap_mangen::Man::new(cmde).render(&mut page)?;
        return write_out(&mut std::io::stdout(), &page).map(|()| 0);
    };
    let written = std::fs::create_dir_all(&directory)
        .and_then(|()| clap_mangen::generate_to(cmde, &directory));
    written.with_context(|| format!("cannot write in {}", directory.display())).map(|()| 0)
}
