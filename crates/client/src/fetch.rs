//! Bringing a job's output files to this machine.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use cmde_protocol::JobId;
use cmde_protocol::client::Request;
use cmde_protocol::job::JobSpec;
use cmde_protocol::staging::Delivery;
use cmde_staging::{Names, Patterns};
use tempfile::NamedTempFile;

use crate::Client;
use crate::home::current_directory;
use crate::outcome::{say, usage};

#[derive(Default)]
struct Tally {
    whole: u64,
    partial: u64,
    left: u64,
}

/// `partial` also takes the files of an array's tasks that have not completed.
pub async fn outputs(client: &mut Client, id: JobId, to: &Path, partial: bool) -> Result<()> {
    // An unknown task is refused here.
    client.job(id).await?;
    let spec = client.spec(id).await?;
    if spec.inputs.is_none() {
        return copy_shared(client, id, &spec, to).await;
    }
    let takes_partial = partial || spec.array.is_none() || id.task.is_some();
    if takes_partial {
        client.command(Request::StageOut(id)).await?;
    }
    let Tally { whole, partial, left } = bring(client, id, &spec, to, takes_partial).await?;
    say(format_args!("files fetched to {}: {}", to.display(), whole + partial));
    if partial > 0 {
        say(format_args!(
            "{partial} of the files are from jobs or tasks that have not completed, and may be cut short"
        ));
    } else if left > 0 {
        say(format_args!("tasks that have not completed have {left} more, which --partial takes"));
    }
    Ok(())
}

/// Brings a job's outputs from private directories, if this is the directory that it was submitted in.
pub async fn at_the_end(client: &mut Client, id: JobId, spec: &JobSpec) -> Result<()> {
    let is_home = current_directory().is_ok_and(|directory| directory == spec.directory);
    if spec.inputs.is_some()
        && (!is_home || bring(client, id, spec, spec.directory.as_ref(), false).await?.left > 0)
    {
        say(format_args!(
            "job {id} has left its files with the cluster: `cmde fetch --partial {id}` brings them"
        ));
    }
    Ok(())
}

fn outputs_of(spec: &JobSpec, id: JobId) -> Result<Patterns> {
    let own = spec.array.as_ref().map(|array| array.outputs(spec, id));
    Ok(Patterns::new(own.as_ref().unwrap_or(&spec.outputs))?)
}

/// The job itself, or for an array the tasks that have begun.
async fn members(client: &mut Client, id: JobId, spec: &JobSpec) -> Result<Vec<JobId>> {
    match spec.array.is_some() && id.task.is_none() {
        true => Ok(client.tasks(id).await?.into_keys().map(|task| id.with_task(task)).collect()),
        false => Ok(vec![id]),
    }
}

async fn bring(
    client: &mut Client,
    id: JobId,
    spec: &JobSpec,
    to: &Path,
    takes_partial: bool,
) -> Result<Tally> {
    let (mut staging, mut names, mut tally) =
        (client.staging().await?, Names::default(), Tally::default());
    let (mut last, mut has_renamed): (Option<Delivery>, _) = (None, false);
    while let page @ [_, ..] = &staging.deliveries(id, last.as_ref()).await?[..] {
        for delivery in page {
            let outputs = outputs_of(spec, delivery.job)?;
            for file in delivery.files.iter().filter(|file| outputs.matches(file.path.as_ref())) {
                if !delivery.is_whole && !takes_partial {
                    tally.left += 1;
                } else if let Some(name) = names.choose(delivery, file) {
                    if name != file.path && !std::mem::replace(&mut has_renamed, true) {
                        say(format_args!(
                            "several ranks or tasks have made {}, so later ones get names such as {}",
                            file.path.display(),
                            name.display()
                        ));
                    }
                    staging.fetch(file, &to.join(name)).await?;
                    *(if delivery.is_whole { &mut tally.whole } else { &mut tally.partial }) += 1;
                }
            }
        }
        last = page.last().cloned();
    }
    if spec.transcript.is_some() {
        let common = JobSpec { array: None, inputs: None, environment: Vec::new(), ..spec.clone() };
        for member in members(client, id, spec).await? {
            let own = spec.array.as_ref().map(|array| array.task(&common, member));
            let names =
                own.as_ref().unwrap_or(&common).transcript_names(member).unwrap_or_default();
            tally.whole += transcribe(client, member, names.map(|name| to.join(name))).await?;
        }
    }
    Ok(tally)
}

fn draft_for(path: &Path) -> Result<NamedTempFile> {
    let directory = path.parent().unwrap_or(path);
    let mut builder = tempfile::Builder::new();
    builder.prefix(".cmde-").permissions(fs::Permissions::from_mode(0o666));
    let draft = fs::create_dir_all(directory).and_then(|()| builder.tempfile_in(directory));
    draft.with_context(|| format!("cannot write {}", path.display()))
}

/// Writes a job's standard output and error to their files, and returns how many those are.
async fn transcribe(client: &mut Client, id: JobId, paths: [PathBuf; 2]) -> Result<u64> {
    let paths = &paths[..if paths[0] == paths[1] { 1 } else { 2 }];
    let draft =
        |path: &PathBuf| (path != Path::new("/dev/null")).then(|| draft_for(path)).transpose();
    let drafts = paths.iter().map(draft).collect::<Result<Vec<_>>>()?;
    let files = [0, paths.len() - 1].map(|place| drafts[place].as_ref().map(|one| one.as_file()));
    if !client.copy_output(id, files).await? {
        bail!("job {id} has printed more than is kept: `cmde logs {id}` has the newest of it");
    }
    let mut count = 0;
    for (draft, path) in drafts.into_iter().zip(paths) {
        let Some(draft) = draft else { continue };
        draft.persist(path).with_context(|| format!("cannot write {}", path.display()))?;
        count += 1;
    }
    Ok(count)
}

/// A job that has run in its submitter's directory has its outputs there.
async fn copy_shared(client: &mut Client, id: JobId, spec: &JobSpec, to: &Path) -> Result<()> {
    let from = Path::new(&spec.directory);
    if spec.outputs.is_empty() || to.canonicalize().is_ok_and(|to| to == from) {
        say(format_args!("job {id} writes its files straight to {}", from.display()));
        return Ok(());
    }
    let mut unclaimed = Patterns::new(&[])?.find(from).map_err(|error| {
        usage(format!("job {id} has run in a shared directory, which cannot be read here: {error}"))
    })?;
    let varies = spec.outputs.iter().any(|pattern| pattern.contains('{'));
    let members = if varies { members(client, id, spec).await? } else { vec![id] };
    let mut count = 0;
    for member in members {
        let outputs = outputs_of(spec, member)?;
        for name in unclaimed.extract_if(.., |name| outputs.matches(name)) {
            let draft = draft_for(&to.join(&name))?;
            fs::copy(from.join(&name), &draft)
                .with_context(|| format!("cannot copy {}", name.display()))?;
            draft.persist(to.join(name))?;
            count += 1;
        }
    }
    say(format_args!("files copied from {} as they are now: {count}", from.display()));
    Ok(())
}
