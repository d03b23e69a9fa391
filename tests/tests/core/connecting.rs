//! Defaults, attributes and failures of a connection.

use std::time::Duration;

use bareverbs::uverbs::abi::verbs::{GidEntry, qp_mask};
use bareverbs::{
    Access, ConnectOptions, Device, ErrorKind, Gid, GidKind, Mtu, QpOptions, QpState, Request, Result, Status,
};
use bareverbs_softnic::SoftOptions;
use bareverbs_tests::null::NullDevice;
use bareverbs_tests::soft::{PATIENCE, Side, pattern};

/// The GID index that reaches the kernel when a queue pair connects on a port with this table.
fn chosen_gid(table: &[(&str, GidKind)]) -> Result<u8> {
    let (null, device) = NullDevice::open();
    let entry = |(gid_index, (gid, kind)): (u32, &(&str, GidKind))| GidEntry {
        gid: gid.parse::<Gid>().unwrap().octets(),
        gid_index,
        port_num: 1,
        gid_type: kind.code().into(),
        netdev_ifindex: 0,
    };
    null.log().roce_gids = (0..).zip(table).map(entry).collect();
    let mut qp = device.queue_pair(&device.completion_queue(256)?, &QpOptions::new())?;
    qp.connect(&qp.endpoint())?;
    let index =
        null.log().changes.iter().find(|change| change.attr_mask & qp_mask::AV != 0).unwrap().dest.sgid_index;
    assert_eq!(device.default_port()?.default_gid().map(|entry| entry.index), Some(index));
    Ok(index)
}

#[test]
fn the_default_gid_is_the_routable_v2_one() -> Result<()> {
    use GidKind::{RoceV1 as V1, RoceV2 as V2};
    let with =
        |more: &[(&'static str, GidKind)]| chosen_gid(&[&[("fe80::1", V1), ("fe80::1", V2)], more].concat());
    assert_eq!(with(&[("192.0.2.1", V1), ("192.0.2.1", V2)])?, 3);
    assert_eq!(with(&[("2001:db8::1", V1), ("2001:db8::1", V2)])?, 3);
    assert_eq!(with(&[("169.254.0.1", V2), ("2001:db8::1", V2)])?, 3);
    assert_eq!(with(&[("2001:db8::1", V2), ("192.0.2.1", V1), ("192.0.2.1", V2)])?, 4);
    assert_eq!(with(&[])?, 1);
    Ok(())
}

#[test]
fn ports_with_different_mtus_settle_on_the_smaller() -> Result<()> {
    const LEN: usize = 64 << 10;
    let side = |mtu| Side::new(SoftOptions::new().mtu(mtu), &QpOptions::new());
    let (mut large, mut small) =
        Side::join(side(Mtu::Bytes4096)?, side(Mtu::Bytes1024)?, &ConnectOptions::new())?;
    for seed in 0..2 {
        assert_eq!(large.qp.query()?.mtu, Some(Mtu::Bytes1024));
        let (region, mut written) = (small.device.expose(LEN, Access::all())?, vec![0; LEN]);
        large.qp.post(Request::write(large.patterned(LEN, seed)?, region.remote()))?;
        large.qp.post(Request::read(large.device.alloc(LEN)?, region.remote()))?;
        let _ = large.success()?;
        assert!(large.success()?.take_buffer().unwrap()[..] == pattern(LEN, seed));
        region.read(0, &mut written)?;
        assert!(written == pattern(LEN, seed));
        std::mem::swap(&mut large, &mut small);
    }
    Ok(())
}

#[test]
fn a_silent_peer_is_named_and_the_flushed_requests_differ() -> Result<()> {
    let side = || Side::new(SoftOptions::new(), &QpOptions::new());
    let (mut near, far) =
        Side::join(side()?, side()?, &ConnectOptions::new().ack_timeout(Duration::from_millis(1)))?;
    far.soft.set_unplugged(true);
    let region = far.device.expose(8, Access::all())?;
    near.qp.post(Request::read(near.device.alloc(8)?, region.remote()).id(41))?;
    near.qp.post(Request::send(near.device.alloc(8)?).id(42).unsignalled())?;

    let (mut first, mut second) = (near.cq.wait(PATIENCE)?, near.cq.wait(PATIENCE)?);
    let error = first.check().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Completion(Status::RetriesExceeded));
    for part in ["read 41", "127.0.0.1", &format!("{:#x}", far.qp.number()), "GID index"] {
        assert!(error.to_string().contains(part), "{part:?} is not in: {error}");
    }
    assert_eq!((second.id(), second.status()), (42, Status::Flushed));
    assert!(first.take_buffer().is_some() && second.take_buffer().is_some());
    assert_eq!(near.qp.query()?.state, QpState::Error);
    Ok(())
}

#[test]
fn a_link_that_comes_back_in_time_loses_and_repeats_nothing() -> Result<()> {
    let side = || Side::new(SoftOptions::new(), &QpOptions::new());
    let (mut near, far) =
        Side::join(side()?, side()?, &ConnectOptions::new().ack_timeout(Duration::from_millis(500)))?;
    let counter = far.device.expose(8, Access::ATOMIC)?;
    for count in 0..6 {
        far.soft.set_unplugged(count == 2);
        near.qp.post(Request::fetch_add(near.device.alloc(8)?, counter.remote(), 1))?;
    }
    for count in 0..6u64 {
        assert_eq!(near.success()?.take_buffer().unwrap()[..], count.to_ne_bytes());
    }
    Ok(())
}

#[test]
fn impossible_arguments_name_their_cause() -> Result<()> {
    let Side { device, cq, mut qp, .. } = Side::new(SoftOptions::new(), &QpOptions::new())?;
    let creating = |options: QpOptions| device.queue_pair(&cq, &options).unwrap_err().to_string();
    assert!(creating(QpOptions::new().port(2)).contains("no port 2"));
    assert!(creating(QpOptions::new().gid_index(9)).contains("no GID at index 9"));
    assert!(creating(QpOptions::new().send_depth(u32::MAX)).contains("send depth is 4294967295"));
    assert!(creating(QpOptions::new().inline_bytes(u32::MAX)).contains("inline size"));
    assert!(Device::open("mlx5_99").unwrap_err().to_string().contains("soft0"));

    let mut peer = qp.endpoint();
    assert!(
        qp.connect_with(&peer, &ConnectOptions::new().retries(8))
            .unwrap_err()
            .to_string()
            .contains("retries is 8")
    );
    peer.gid = "::1".parse().unwrap();
    assert!(qp.connect(&peer).unwrap_err().to_string().contains("IPv4"));
    qp.connect(&qp.endpoint())?;
    assert!(qp.connect(&qp.endpoint()).unwrap_err().to_string().contains("reset it first"));
    Ok(())
}
