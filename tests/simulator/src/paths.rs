//! Direct paths, as streams of bytes under libmp's real records. Each way may break, stall or swallow
//! all from any byte on. No such fault excuses anything.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io;
use std::rc::Rc;

use cmde_executor::dialler::Miss;
use cmde_executor::driver::PathEnd;
use cmde_protocol::Incarnation;
use cmde_protocol::access::KeyId;
use cmde_protocol::cpu::Features;
use cmde_protocol::path::{Call, Contact, Secrets};
use rand::Rng;
use rand::seq::IndexedRandom;

use crate::executor::{Hosted, Task};
use crate::network::{IDLE_MS, node_at};
use crate::scenario::TIMEOUT_MS;
use crate::world::{Event, Machine, NodeId, World};

const CALL_TIMEOUT_MS: u64 = 5_000;

#[derive(Clone, Copy, Debug)]
enum Fault {
    Break,
    Stall(u64),
    /// Neither end is told.
    Swallow,
}

/// One way of a path.
#[derive(Debug, Default)]
struct Lane {
    in_flight: VecDeque<u8>,
    arrived: VecDeque<u8>,
    capacity: usize,
    /// The fault that comes after so many more bytes.
    fault: Option<(usize, Fault)>,
    /// Its writer has closed it, and its reader has heard of the end.
    is_closed: bool,
    has_ended: bool,
    /// An [`Event::Carry`] is on its way.
    is_carried: bool,
    /// Its writer has found no room.
    is_awaited: bool,
}

/// One end. The lanes are the one that it writes, and the one that it reads.
#[derive(Clone, Debug)]
pub struct Wire([Rc<RefCell<Lane>>; 2]);

impl cmde_mailbox::Wire for Wire {
    fn write(&mut self, parts: [&[u8]; 2]) -> io::Result<usize> {
        if self.0[1].borrow().has_ended {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        let lane = &mut *self.0[0].borrow_mut();
        let (room, mut written) = (lane.capacity - lane.in_flight.len() - lane.arrived.len(), 0);
        for part in parts {
            let fitting = part.len().min(room - written);
            lane.in_flight.extend(&part[..fitting]);
            lane.is_awaited |= fitting < part.len();
            written += fitting;
        }
        Ok(written)
    }

    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let lane = &mut *self.0[1].borrow_mut();
        match io::Read::read(&mut lane.arrived, into)? {
            0 if lane.has_ended => Err(io::ErrorKind::UnexpectedEof.into()),
            read => Ok(read),
        }
    }

    fn readable<'a>(wires: impl Iterator<Item = &'a Self>) -> u64 {
        wires.enumerate().map(|(place, wire)| u64::from(wire.is_readable()) << place).sum()
    }

    fn is_congested(&self) -> bool {
        !self.0[0].borrow().in_flight.is_empty()
    }

    fn close(self) {
        self.0[0].borrow_mut().is_closed = true;
    }
}

impl Wire {
    pub fn is_readable(&self) -> bool {
        let (own, other) = (self.0[0].borrow(), self.0[1].borrow());
        !own.is_closed && (other.has_ended || !other.arrived.is_empty())
    }
}

/// The kernel's hold on one end, which closes it when its process has gone.
#[derive(Debug)]
pub struct Socket {
    pub path: usize,
    pub wire: Wire,
}

impl Drop for Socket {
    fn drop(&mut self) {
        cmde_mailbox::Wire::close(self.wire.clone());
    }
}

pub struct Path {
    /// The caller first.
    ends: [(NodeId, Incarnation); 2],
    /// By the end that writes each.
    lanes: [Rc<RefCell<Lane>>; 2],
}

/// The outcome of a call, on its way to the caller.
pub struct Answer(pub Result<PathEnd<Hosted>, Miss>);

impl std::fmt::Debug for Answer {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.as_ref().map(|(socket, _)| socket.path).fmt(formatter)
    }
}

impl World {
    pub fn dial_path(&mut self, caller: NodeId, call: Call, contact: &Contact) {
        let most_ms = 3 * self.scenario.latency_ms;
        self.soon(most_ms, node_at(&contact.address), Event::Call(call, caller));
    }

    pub fn answer_call(&mut self, callee: NodeId, call: Call, caller: NodeId) {
        let is_reached = self.can_reach(caller, callee)
            && self.nodes[callee].frozen_until_ms <= self.now_ms
            && !self.scenario.is_behind_nat(callee);
        if !is_reached {
            self.mark_once("an executor could not be called");
            let answer = Answer(Err(Miss::Unreached));
            return self.soon(CALL_TIMEOUT_MS, caller, Event::Answered(call, answer));
        }
        let mut outcome = Err(Miss::Refused);
        self.with_machine(callee, |world, machine| {
            let Machine::Executor(executor) = machine else {
                unreachable!("only executors are called")
            };
            if executor.admits(call, KeyId::FOUNDER, world.now_ms) {
                let [theirs, own] = world.connect([(caller, call.from), (callee, call.to)]);
                executor.handle_path([call.to, call.from], own, world.now_ms);
                world.act(callee, executor);
                outcome = Ok(theirs);
            }
        });
        outcome.is_err().then(|| self.mark_once("a call for a path was refused"));
        self.soon(self.scenario.latency_ms, caller, Event::Answered(call, Answer(outcome)));
    }

    fn connect(&mut self, ends: [(NodeId, Incarnation); 2]) -> [PathEnd<Hosted>; 2] {
        let is_rough = self.scenario.faults > 0 && self.now_ms < self.scenario.faults_until_ms;
        let lanes = [(); 2].map(|()| {
            let random = &mut self.random;
            let stall = Fault::Stall(random.random_range(1..4 * TIMEOUT_MS));
            let fault = *[Fault::Break, stall, Fault::Swallow].choose(random).unwrap_or(&stall);
            let within_bytes = *[200, 2_000, 200_000].choose(random).unwrap_or(&1);
            let fault = (random.random_range(0..within_bytes), fault);
            Rc::new(RefCell::new(Lane {
                capacity: *[150, 40_000, 600_000].choose(random).unwrap_or(&1),
                fault: Some(fault).filter(|_| is_rough && random.random_bool(0.4)),
                ..Lane::default()
            }))
        });
        let (path, is_encrypted) = (self.paths.len(), self.random.random_bool(0.1));
        self.paths.push(Path { ends, lanes: lanes.clone() });
        [0, 1].map(|end| {
            let [sending, receiving] = [end, 1 - end].map(|way| [way as u8; 16]);
            let secrets = Secrets { sending, receiving, cpu: Features::default() };
            let wire = Wire([lanes[end].clone(), lanes[1 - end].clone()]);
            (Socket { path, wire }, is_encrypted.then_some(secrets))
        })
    }

    /// Sets in motion what either end of the path has done.
    pub fn stir(&mut self, path: usize) {
        for way in 0..2 {
            let (lane, writer) = (self.paths[path].lanes[way].clone(), self.paths[path].ends[way]);
            let lane = &mut *lane.borrow_mut();
            let has_room = lane.in_flight.len() + lane.arrived.len() < lane.capacity;
            if has_room && std::mem::take(&mut lane.is_awaited) {
                self.schedule(0, writer.0, Event::Rank(writer.1, Task::Wake));
            }
            let has_work = !lane.has_ended && (lane.is_closed || !lane.in_flight.is_empty());
            if has_work && !std::mem::replace(&mut lane.is_carried, true) {
                self.soon(self.scenario.latency_ms, writer.0, Event::Carry { path, way });
            }
        }
    }

    pub fn carry_bytes(&mut self, path: usize, way: usize) {
        let Path { ends, lanes } = &self.paths[path];
        let ([from, to], lanes) = ([ends[way], ends[1 - way]], lanes.clone());
        let mut lane = lanes[way].borrow_mut();
        let mut bytes = lane.in_flight.len();
        if self.random.random_bool(0.3) {
            bytes = self.random.random_range(0..=bytes);
        }
        let is_cut = !self.can_reach(from.0, to.0) || !self.nodes[from.0].is_alive;
        let fault = match &mut lane.fault {
            _ if is_cut => {
                bytes = 0;
                Some(if self.random.random_bool(0.3) {
                    Fault::Break
                } else {
                    Fault::Stall(IDLE_MS / 2)
                })
            }
            Some((left, fault)) => {
                bytes = bytes.min(*left);
                *left -= bytes;
                (*left == 0).then_some(*fault)
            }
            None => None,
        };
        let carried = Vec::from_iter(lane.in_flight.drain(..bytes));
        lane.arrived.extend(carried);
        lane.has_ended |= lane.is_closed && lane.in_flight.is_empty() && fault.is_none();
        lane.is_carried = false;
        match fault {
            None => {}
            Some(Fault::Break) => {
                lane.in_flight.clear();
                (lane.has_ended, lanes[1 - way].borrow_mut().has_ended) = (true, true);
                self.soon(IDLE_MS, from.0, Event::Rank(from.1, Task::Wake));
                self.mark_once("fault: a path breaks");
            }
            Some(Fault::Stall(ms)) => {
                lane.fault.take_if(|(left, _)| *left == 0);
                lane.is_carried = true;
                self.schedule(ms, from.0, Event::Carry { path, way });
                self.mark_once("fault: a path stalls");
            }
            Some(Fault::Swallow) => {
                lane.in_flight.clear();
                lane.is_carried = lane.is_closed;
                self.mark_once("fault: a path swallows all");
            }
        }
        drop(lane);
        let attempt = self.database.main_job().filter(|job| {
            job.current().is_some_and(|attempt| attempt.plan.attempt == from.1.attempt)
        });
        if bytes > 0
            && attempt.is_some_and(|job| job.ranks[from.1.rank.index()].incarnation > from.1.number)
        {
            self.mark_once("a path brought bytes of a rank that had been replaced");
        }
        self.schedule(0, to.0, Event::Rank(to.1, Task::Wake));
        self.stir(path);
    }
}
