//! Programs give their known answers.

use serde_json::Value;

use crate::support::{Cluster, Running, Scratch};

const PASSED: &str = "all checks passed\n";
const ROUTES: [&str; 3] = ["", "--route channel", "--executors 2"];

fn builtin(ranks: u32, words: &str) -> Value {
    serde_json::from_str(
        &Scratch::new().run(&format!("run -n {ranks} builtin:{words} --json")).output(),
    )
    .unwrap()
}

#[test]
fn point_to_point_follows_the_standard_on_every_route() {
    let scratch = Scratch::with_program("tests/programs/point_to_point.c");
    for route in ROUTES {
        assert_eq!(scratch.run(&format!("run -n 3 {route} ./point_to_point")).output(), PASSED);
    }
}

#[test]
fn collectives_follow_the_standard_on_one_to_seven_ranks() {
    let scratch = Scratch::with_program("tests/programs/collectives.c");
    for route in ROUTES {
        assert_eq!(scratch.run(&format!("run -np 7 {route} collectives")).output(), PASSED);
    }
}

#[test]
fn the_c_laplace_survives_kills() {
    let scratch = Scratch::with_program("examples/laplace.c");
    let calm = scratch.run("run -n 1 ./laplace").output();
    assert!(calm.ends_with("sweep 6000: 249.9929356226 V at the centre\n"), "{calm}");
    assert_eq!(Cluster::start(&scratch, "").run_with_kills(&["./laplace"]), calm);
}

#[test]
fn the_c_pi_survives_kills_over_each_transport() {
    for transport in ["quic", "tls", "tcp"] {
        let scratch = Scratch::with_program("examples/pi.c");
        let output =
            Cluster::start(&scratch, &format!("--transport {transport}")).run_with_kills(&["./pi"]);
        assert_eq!(output, "6283553 hits of 8000000: pi is about 3.141777\n");
    }
}

#[test]
fn the_built_in_laplace_is_the_same_on_any_number_of_ranks() {
    let one = builtin(1, "laplace");
    assert_eq!(format!("{:.10}", one["centre_volts"].as_f64().unwrap()), "249.9929356226");
    assert_eq!(builtin(5, "laplace"), one);
    assert_eq!(
        builtin(5, "laplace --size 3 --sweeps 9"),
        builtin(2, "laplace --size 3 --sweeps 9")
    );
}

#[test]
fn the_monte_carlo_workloads_agree_with_their_known_answers() {
    let near = |value: &Value, known: f64, error: f64| {
        assert!((value.as_f64().unwrap() - known).abs() < error, "{value} is not {known}")
    };
    let pi = builtin(3, "pi");
    assert_eq!(builtin(1, "pi"), pi);
    near(&pi["estimate"], std::f64::consts::PI, 4.0 * 0.00058);
    let detector = builtin(3, "detector");
    near(&detector["known_percent"], 0.88078, 0.000005);
    near(&detector["efficiency_percent"], 0.88078, 4.0 * 0.0033);
    let doublet = builtin(2, "doublet --defocus 15,19,23 --chunks 4");
    for (point, known) in [73.59, 94.73, 70.19].into_iter().enumerate() {
        near(&doublet["points"][point]["passes_percent"], known, 0.2);
    }
}

/// Runs `rust_api_as_a_rank` of this very test program on three ranks.
#[test]
fn the_rust_api_works() {
    let this = std::env::current_exe().unwrap();
    let arguments =
        [this.to_str().unwrap(), "--exact", "programs::the_rust_api_works", "--nocapture"];
    if std::env::var_os("CMDE_RANK").is_some() {
        return rust_api_as_a_rank().unwrap();
    }
    assert!(matches!(cmde_mpi::World::init(), Err(cmde_mpi::Error::NotUnderCmde)));
    let output = Running::start(&mut Scratch::new().cmde("run -n 3", &arguments)).end().output();
    assert_eq!(output.matches("the Rust API works").count(), 3, "{output}");
}

fn rust_api_as_a_rank() -> cmde_mpi::Result {
    use cmde_mpi::{Error, Operation, Receiving, World};

    let world = World::init()?;
    let (rank, began) = (world.rank(), world.time()?);
    let (own, next, previous) = (rank as u32, (rank + 1) % 3, (rank + 2) % 3);
    world.send_value(next, 1, &(format!("from {rank}"), vec![Some(1.5)]))?;
    let (value, status): ((String, Vec<Option<f64>>), _) = world.receive_value(None, 1)?;
    assert_eq!((value, status.source), ((format!("from {previous}"), vec![Some(1.5)]), previous));

    let mut pending = vec![
        world.start_receive(previous, 2, vec![0u32; 4])?,
        world.start_receive(previous, 3, vec![0; 4])?,
    ];
    world.send(next, 3, &[own, 7])?;
    assert_eq!(Receiving::wait_any(&mut pending)?.unwrap().0, [previous as u32, 7]);
    assert!(!pending[0].is_complete()? && world.try_probe(None, 9)?.is_none());
    drop(pending);
    world.barrier()?;
    world.send(next, 2, &[own, 7])?;
    assert!(matches!(world.receive(previous, 2, &mut [0u32]), Err(Error::Mpi { class: 14, .. })));
    assert!(
        matches!(world.send(3, 0, &[own]), Err(Error::Mpi { class: 6, message }) if message.contains("no rank 3"))
    );

    let (mut sum, mut block, mut name) = ([own + 1], [0], rank.to_string());
    world.scan(&mut sum, Operation::Sum)?;
    assert_eq!(world.all_gather(&sum)?, [1, 3, 6]);
    world.all_reduce(&mut sum, Operation::Product)?;
    world.scatter(1, &[5, 6, 7], &mut block)?;
    world.broadcast_value(2, &mut name)?;
    assert_eq!((sum, block, name.as_str()), ([18], [5 + own], "2"));
    assert_eq!(
        world.all_to_all(&[own, own + 10, own + 20])?,
        [0, 1, 2].map(|from| from + 10 * own)
    );
    assert_eq!(world.gather(1, &vec![own; rank])?, (rank == 1).then_some(vec![1, 2, 2]));
    let ends = world.duplicate()?.split((rank != 1).then_some(0), -(rank as i32))?;
    assert_eq!(ends.as_ref().map(|ends| ends.rank()), [Some(1), None, Some(0)][rank]);
    assert!(world.time()? > began);
    world.finalize()?;
    println!("the Rust API works");
    Ok(())
}

#[test]
fn a_small_buffer_that_changes_as_it_is_sent_is_no_divergence() {
    let scratch = Scratch::with_program("tests/programs/scenes.c");
    scratch.run("run -n 2 --route channel --on-divergence fail ./scenes restless").output();
}
