//! Job files, rows and scripts as people save them, and what is refused.

use crate::support::{Cluster, Running, Scratch};

const JOB: &str = r#"name = "scan"
command = ["printf", "%s|%s\n", "{focus}", "{material}"]
time = "5m"
memory = "300M"
"#;
const PRINTED: &str = "0|NaI\n0|a b; $(touch owned)\n2.5|NaI\n2.5|a b; $(touch owned)\n";

#[test]
fn each_way_of_saving_a_sweep_gives_the_same_tasks() {
    let scratch = Scratch::new();
    let cluster = Cluster::start(&scratch, "--executors 2");
    let plain =
        format!("{JOB}\n[sweep]\nfocus = [0, 2.5]\nmaterial = ['NaI', 'a b; $(touch owned)']\n");
    let from_windows = format!(
        "\u{feff}{}",
        plain.replace('\n', "\r\n").replace("300M", "300 mb").replace("5m", "0-0:5")
    );
    let rows = format!(
        "\u{feff}Scan of May;\r\n;\r\nfocus;material\r\n\r\n{}",
        PRINTED.replace('|', ";\"").replace('\n', "\"\r\n").replace('.', ",")
    );
    scratch.write("rows.csv", &rows);
    scratch.write("wide.csv", Vec::from_iter(rows.encode_utf16().flat_map(u16::to_le_bytes)));
    for text in
        [plain, from_windows, format!("{JOB}rows = 'rows.csv'"), format!("{JOB}sweep = 'wide.csv'")]
    {
        scratch.write("job.toml", &text);
        assert_eq!(cluster.submit("job.toml", &[]).output(), PRINTED, "{text}");
    }
    assert_eq!(cluster.run("submit job.toml --follow --array 2").output(), "2.5|NaI\n");
    assert!(!scratch.path("owned").exists());
}

#[test]
fn a_mistake_is_refused_with_its_cause_and_nothing_is_queued() {
    let scratch = Scratch::new();
    let cluster = Cluster::start(&scratch, "--executors 1");
    let values = format!("{:?}", Vec::from_iter(0..3_000));
    let job_files = [
        (
            "command = ['true']\n\nrnaks = 2".into(),
            "job.toml, line 3: `rnaks` is an unknown key; the nearest known is `ranks`",
        ),
        ("command = ['true']\nmemory = '1,5G'".into(), "line 2: invalid value '1,5G'"),
        ("command = ['true']\ninputs = ['absent.txt']".into(), "there is no input absent.txt"),
        ("command = ['true']\ninputs = ['../other']".into(), "not inside the job's directory"),
        ("command = ['true']\noutputs = ['/etc/*']".into(), "not inside the job's directory"),
        (
            "command = ['true']\noutputs = ['{x}']\nsweep = {x = ['../up']}".into(),
            "outside the job's directory",
        ),
        ("command = ['true']\ndependency = 'afterok:99'".into(), "there is no job 99"),
        (
            "command = ['echo', '{fcous}']\nsweep = {focus = [1]}".into(),
            "the nearest known is `focus`",
        ),
        (
            "command = ['bash', '-ec', 'echo {x}']\nsweep = {x = ['a; b']}".into(),
            "\"$CMDE_SWEEP_X\"",
        ),
        (
            format!("command = ['true']\nsweep = {{a = {values}, b = {values}}}"),
            "9000000 tasks, over the limit",
        ),
        ("command = ['true']\nrows = '/dev/zero'".into(), "over the limit of 16 MiB"),
        (String::new(), "has no command"),
    ];
    let scripts = [
        (
            "#SBATCH --tmie=5",
            "job.sh, line 2: `--tmie=5` is an unknown option; the nearest known is `time`",
        ),
        ("#SBATCH -t 1:2:3:4", "line 2: invalid value '1:2:3:4'"),
        ("#SBATCH –-time=5", "a word processor"),
        ("#SBATCH --test-only", "cannot honour --test-only"),
        ("#SBATCH -o %q.out", "%q in %q.out stands for nothing"),
        ("#PBS -l nodes=1+2", "unlike parts"),
    ];
    let scripts =
        scripts.map(|(line, words)| ("job.sh", format!("#!/bin/sh\n{line}\ntrue"), words));
    for (name, text, words) in
        job_files.map(|(text, words)| ("job.toml", text, words)).into_iter().chain(scripts)
    {
        scratch.write(name, text);
        cluster.run(&format!("submit {name}")).assert_failed(2, words);
    }
    Running::start(&mut cluster.command("submit --sweep x=1 --wrap", &["echo {x}"]))
        .end()
        .assert_failed(2, "never become shell code");
    cluster.run("submit --array 0-9999999999 true").assert_failed(2, "limit of 4000000");
    assert_eq!(cluster.status("").jobs, []);
}

#[test]
fn an_outsize_sweep_is_refused_within_little_memory() {
    let scratch = Scratch::new();
    let cluster = Cluster::start(&scratch, "--executors 0");
    let columns = Vec::from_iter((0..200_000).map(|column| format!("c{column}"))).join(",");
    scratch.write("wide.csv", format!("{columns}\n{columns}\n"));
    scratch.write("wide.toml", "command = \"true\"\nrows = \"wide.csv\"\n");
    scratch.write(
        "long.toml",
        format!("command = \"echo {{x}}\"\n[sweep]\nx = [{}]\n", "1,".repeat(7_500_000)),
    );
    for (name, words) in [("wide.toml", "16384 columns"), ("long.toml", "about 1000000 values")] {
        let mut capped = scratch
            .command("prlimit", &["--data=200000000", env!("CARGO_BIN_EXE_cmde"), "submit", name]);
        crate::support::Running::start(capped.env("CMDE_CLUSTER", "cluster"))
            .end()
            .assert_failed(2, words);
    }
    assert!(cluster.status("").jobs.is_empty());
}
