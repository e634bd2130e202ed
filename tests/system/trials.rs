//! `cmde trial`

use crate::support::{Running, Scratch};

#[test]
fn a_sound_program_gives_the_same_under_the_usual_faults_and_each_has_its_cost() {
    let scratch = Scratch::new();
    scratch.write("ledger", "before\n");
    let script = "for step in $(seq 40); do echo $CMDE_RANK $step; echo $step >> ledger-$CMDE_RANK; sleep 0.03; done; cat ledger";
    let text = Running::start(
        &mut scratch.cmde("trial --runs 2 --json --chaos-seed 7 -n 2 sh -c", &[script]),
    )
    .end()
    .output();
    let findings: serde_json::Value = serde_json::from_str(&text).unwrap();
    let runs = findings["runs"].as_array().unwrap();
    assert_eq!(
        Vec::from_iter(runs.iter().map(|run| (run["seed"].as_u64(), run["same"].as_bool()))),
        [(Some(7), Some(true)), (Some(8), Some(true))]
    );
    let faults = runs.iter().flat_map(|run| run["faults"].as_array().unwrap());
    assert!(faults.filter(|cost| cost["restore_ms"].is_u64()).count() >= 2, "{text}");
    assert_eq!(
        Vec::from_iter(scratch.contents("").into_keys()),
        ["", "ledger"].map(std::path::PathBuf::from)
    );
}

#[test]
fn a_difference_in_output_or_files_fails_it_and_gives_the_seed() {
    let scratch = Scratch::new();
    let trial = |options: &str, script: &str| {
        let words = format!(
            "trial --runs 1 --chaos-seed 42 --chaos kill:rank@100ms --checkpoint-every 1h -n 1 {options} sh -c"
        );
        Running::start(&mut scratch.cmde(&words, &[&format!("{script}; sleep 1")])).end()
    };
    let twice = trial("--no-journal", "echo line >> ledger");
    twice.assert_failed(1, "with seed 42, the file ledger has `line` in place of nothing");
    assert!(twice.stdout.contains("DIFFERS") && twice.stdout.contains("kill:rank=0@"), "{twice:?}");
    let drifting = "echo time $(cat /proc/sys/kernel/random/uuid)";
    trial("", drifting).assert_failed(1, "stdout has `time ");
    trial("--ignore-lines time", drifting).output();
    trial("", "cat missing || exit 3")
        .assert_failed(125, "with no fault, the job ended with status 3");
    scratch
        .run("trial --runs 1 --chaos kill:rank@1h -n 1 true")
        .assert_failed(125, "kill:rank@3600s never struck");
}

#[test]
fn what_it_could_not_compare_is_not_called_the_same() {
    let scratch = Scratch::new();
    scratch.write("result", "precious");
    scratch.write("numbers", "1 2 3\n");
    let trial = |options: &str, script: &str, path: &str| {
        let words = format!(
            "trial --runs 2 --chaos kill:rank=0@100ms --checkpoint-every 1h {options} sh -c"
        );
        let mut command = scratch.cmde(&words, &[&format!("{script}; sleep 0.6"), path]);
        Running::start(command.stdin(std::fs::File::open(scratch.path("numbers")).unwrap())).end()
    };
    let (drift, result) =
        ("cat /proc/sys/kernel/random/uuid > $0", scratch.path("result").display().to_string());
    trial("-n 1", drift, &result).assert_failed(1, "the file result has");
    assert_eq!(scratch.read("result"), "precious");
    trial("-n 1", drift, "../result").assert_failed(2, "outside its directory");
    trial("-n 1 --outputs reslt", drift, "result").assert_failed(2, "mend --outputs");
    trial("-n 1", r#"[ "$(cat)" = "1 2 3" ] || exit 1"#, "sh").output();
    let mark = scratch.path("mark").display().to_string();
    let swap = format!(
        "[ $CMDE_RANK = 1 ] || if [ -e {mark} ]; then printf 'b\\na\\n'; else printf 'a\\nb\\n'; touch {mark}; fi"
    );
    assert!(trial("-n 2 --no-journal", &swap, "sh").output().contains("same, reordered"));
    std::fs::remove_file(mark).unwrap();
    trial("-n 2 --no-journal --same-order", &swap, "sh").assert_failed(1, "`b` in place of `a`");
}
