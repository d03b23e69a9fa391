//! Prints the name of the adapter through which an address is reached.

use std::net::IpAddr;

use bareverbs::{Device, Result};

fn main() -> Result<()> {
    let address: IpAddr = std::env::args().nth(1).and_then(|address| address.parse().ok()).expect("ADDRESS");
    println!("{}", Device::open_for((address, 0))?.name());
    Ok(())
}
