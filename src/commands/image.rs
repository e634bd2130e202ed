//! `cmde image list`, `inspect` and `export`

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, Subcommand, ValueEnum};
use cmde_client::ClusterOption;
use cmde_client::outcome::{Outcome, print};
use cmde_client::table::{Table, or_dash};
use cmde_images::{Inspection, Opened, Row};
use cmde_protocol::{JobId, Rank};
use serde_json::to_string_pretty;

#[derive(Subcommand)]
pub enum Command {
    /// List the images of a job, or of all
    List {
        id: Option<JobId>,
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        cluster: ClusterOption,
    },
    /// Show what an image holds, and check all of it
    Inspect {
        #[command(flatten)]
        choice: Choice,
        #[arg(long)]
        json: bool,
    },
    /// Write an image in another tool's format
    Export {
        #[command(flatten)]
        choice: Choice,
        #[arg(long, value_enum)]
        format: Format,
        /// Made if it is missing, and otherwise empty
        #[arg(value_name = "DIR")]
        directory: PathBuf,
    },
}

#[derive(Args)]
pub struct Choice {
    /// The job
    id: JobId,
    #[arg(long, value_name = "R", default_value_t = 0)]
    rank: u32,
    /// Its name in `cmde image list` [default: the rank's newest]
    #[arg(long, value_name = "NAME")]
    image: Option<String>,
    #[command(flatten)]
    cluster: ClusterOption,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Format {
    /// For `criu restore` and `crit`
    Criu,
}

fn rows<'a>(rows: impl IntoIterator<Item = &'a Row>) -> Table {
    let cells = |Row { job, rank, image, bytes, servers }: &Row| {
        [job.clone(), rank.to_string(), image.clone(), bytes.to_string(), servers.join(",")]
    };
    Table::new(["JOB", "RANK", "IMAGE", "BYTES", "SERVERS"], rows.into_iter().map(cells))
}

pub async fn run(command: Command) -> Outcome {
    match command {
        Command::List { id, json, cluster } => {
            let images: Vec<Row> =
                cluster.connect().await?.images(id).await?.0.iter().map(Row::from).collect();
            match json {
                true => print(to_string_pretty(&BTreeMap::from([("images", images)]))?)?,
                false => print(rows(&images))?,
            }
        }
        Command::Inspect { choice, json } => {
            let inspection = choice.open().await?.inspect().await?;
            print(if json { to_string_pretty(&inspection)? } else { text(&inspection) })?
        }
        Command::Export { choice, format: Format::Criu, directory } => {
            choice.open().await?.export(&directory).await?
        }
    }
    Ok(0)
}

impl Choice {
    async fn open(&self) -> Result<Opened> {
        let mut client = self.cluster.connect().await?;
        Opened::new(&mut client, self.id, Rank(self.rank), self.image.as_deref()).await
    }
}

fn text(inspection: &Inspection) -> String {
    let facts = [
        inspection.stored_bytes.to_string(),
        inspection.summary.kernel.clone(),
        inspection.cpu_level.into(),
        inspection.cpu_features.join(","),
    ];
    let processes = inspection.summary.processes.iter().map(|process| {
        let program = process.executable.clone().unwrap_or("(exited)".into());
        let (pid, threads) = (process.pid.to_string(), process.threads.to_string());
        [pid, or_dash(process.parent), threads, program, process.files.join(",")]
    });
    let tables = [
        rows([&inspection.row]),
        Table::new(["STORED", "KERNEL", "LEVEL", "NEEDS"], [facts].into_iter()),
        Table::new(["PID", "PARENT", "THREADS", "PROGRAM", "FILES"], processes),
    ];
    tables.map(|table| table.to_string()).join("\n\n")
}
