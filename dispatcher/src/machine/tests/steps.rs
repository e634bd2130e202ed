//! A script that goes back to before a step finds it again.

use cmde_protocol::job::Script;
use cmde_protocol::step::{Command, Question, Ticket};

use super::*;

const EXECUTOR: LinkId = LinkId(2);

/// Job 1 is a script, which has started job 2 and has then been killed and begun again.
fn replaying() -> Bench {
    let mut bench = Bench::over(Stored::default());
    bench.join(Role::ChannelMemory, MEMORY, Vec::new());
    bench.join(Role::Executor, EXECUTOR, Vec::new());
    let (name, interpreter, option, text) = Default::default();
    let script = Program::Script(Box::new(Script { name, interpreter, option, text, ranks: 2 }));
    let spec = Box::new(JobSpec::new("script".into(), script, 1));
    let submit = client::Request::Submit { spec, ticket: 1 };
    bench.dispatcher.handle_request(CLIENT, submit, Bytes::new());
    bench.settle();
    bench.srun(1, 7, "first");
    bench.kill(incarnation(1, 0, 1), 0);
    let started = RankReport::Started { pid: 1, image: None, replayed: 0 };
    bench.report(EXECUTOR, Report::Rank(incarnation(1, 0, 2), started));
    bench
}

impl Bench {
    fn srun(&mut self, number: u32, ticket: u64, argument: &str) {
        let command = Command {
            name: "step".into(),
            program: Program::Builtin("pi".into()),
            arguments: vec![argument.into()],
            directory: "/".into(),
            environment: Vec::new(),
            ranks: Some(1),
            cores: None,
            container: None,
            input: Vec::new(),
        };
        let (ticket, command) = (Ticket(ticket), Some(Box::new(command)));
        let question = Question { command, ..Question::first(ticket) };
        self.report(EXECUTOR, Report::Rank(incarnation(1, 0, number), RankReport::Step(question)));
    }

    fn outlast_the_grace(&mut self) {
        for _ in 0..2 * self.dispatcher.members.grace_ms() / TICK_MS {
            self.dispatcher.handle_time(self.dispatcher.now_ms() + TICK_MS);
            for link in [MEMORY, EXECUTOR] {
                self.report(link, Report::Heartbeat(Vec::new()));
            }
        }
    }
}

#[test]
fn a_finished_step_is_not_run_again_by_a_replay_under_another_dispatcher() {
    let mut bench = replaying();
    bench.exit(incarnation(2, 0, 1), 0);
    let mut bench = Bench::over(bench.seen.stored);
    bench.join(Role::ChannelMemory, MEMORY, Vec::new());
    bench.join(Role::Executor, EXECUTOR, vec![incarnation(1, 0, 2)]);
    bench.srun(2, 7, "first");
    assert_eq!((bench.job(2).exit_code(), bench.dispatcher.numbers.last_job), (Some(0), 2));
    assert_eq!(bench.job(1).reason, None);
}

#[test]
fn a_step_waits_for_a_replay_until_that_has_passed_it_by() {
    let mut bench = replaying();
    bench.outlast_the_grace();
    assert_eq!(bench.job(2).reason, None);
    bench.srun(2, 8, "second");
    bench.outlast_the_grace();
    assert_eq!(bench.job(2).state(), JobState::Cancelled);
}

#[test]
fn a_replay_that_asks_for_another_run_in_its_place_fails() {
    let mut bench = replaying();
    bench.srun(2, 7, "other");
    assert!(bench.job(1).reason.as_ref().unwrap().contains("asks for another run"));
}
