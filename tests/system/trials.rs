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
        .assert_failed(125, "before its first fault");
}
