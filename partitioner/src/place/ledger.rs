//! A placement with its loads, kept up to date as groups move.

use super::Problem;

#[derive(Clone)]
pub(super) struct Ledger<'a> {
    pub problem: &'a Problem,
    /// By group: its device.
    pub devices: Vec<usize>,
    /// By device: its time, transfers included.
    pub loads: Vec<f64>,
    /// By device: the memory of its groups.
    used: Vec<f64>,
    /// By net and device: how many of the net's groups are there.
    present: Vec<u32>,
}

impl<'a> Ledger<'a> {
    pub fn new(problem: &'a Problem, devices: Vec<usize>) -> Self {
        let count = problem.kind_of.len();
        let present = vec![0; problem.nets.len() * count];
        let mut ledger = Self {
            problem,
            devices,
            loads: vec![0.0; count],
            used: vec![0.0; count],
            present,
        };
        for group in 0..ledger.devices.len() {
            ledger.count(group, 1);
        }
        ledger
    }

    /// The greatest load.
    pub fn busiest(&self) -> f64 {
        self.loads.iter().copied().fold(0.0, f64::max)
    }

    /// Whether every device has the memory for its groups.
    pub fn fits(&self) -> bool {
        self.used
            .iter()
            .enumerate()
            .all(|(device, &used)| used <= self.problem.kind(device).capacity)
    }

    /// Moves a group to a device that can run it.
    pub fn assign(&mut self, group: usize, device: usize) {
        self.count(group, -1);
        self.devices[group] = device;
        self.count(group, 1);
    }

    /// Adds a group to its device's figures if `sign` is 1, and takes it out if `sign` is -1.
    fn count(&mut self, group: usize, sign: i32) {
        let problem = self.problem;
        let device = self.devices[group];
        let kind = problem.kind(device);
        let mut change = f64::from(sign) * kind.times[group];
        for &net in &problem.nets_of[group] {
            let present = &mut self.present[net * self.loads.len() + device];
            // A device pays for a net if it holds some of its groups, but not all.
            let pays = |present: u32| {
                i32::from(present > 0 && (present as usize) < problem.nets[net].len())
            };
            let paid = pays(*present);
            *present = present.wrapping_add_signed(sign);
            change += f64::from(pays(*present) - paid) * kind.transfers[net];
        }
        self.loads[device] += change;
        self.used[device] += f64::from(sign) * problem.sizes[group];
    }
}
