//! What the real drivers never do, or do only by chance. The guests in CI cover what they always do.

pub(super) mod guest;

use std::io;
use std::time::{Duration, Instant};

use bareverbs_mlx5::devx::capability::{Page, general};
use bareverbs_mlx5::devx::layout::{self, command, cq, dct, mkey, modify_cq, qp, umem, wq};
use bareverbs_mlx5::devx::{Field, Mailbox, Opcode, Status};
use bareverbs_mlx5::wqe;

use self::guest::{Guest, PATIENCE, Queues, RAM_BYTES, about, socket_path, with_pages};
use super::{Link, Server};

fn names(violations: &[String]) -> Vec<&str> {
    violations.iter().filter_map(|line| line.strip_prefix("violation ")?.split(':').next()).collect()
}

fn arm(guest: &mut Guest, queues: &Queues, sequence: u32, consumed: u32) {
    let word = u64::from(sequence % 4) << 60 | u64::from(consumed) << 32 | u64::from(queues.cq);
    guest.store_in_pieces(queues.uar, 0x20, &word.to_be_bytes(), 4);
}

fn write_once(guest: &mut Guest, queues: &Queues, counter: u16) {
    let wqe = guest.post_write(queues, counter, 0x8000, b"anything");
    guest.store_in_pieces(queues.uar, 0x800, &wqe[..8], 8);
}

#[test]
fn a_file_at_the_sockets_path_is_left_alone() {
    let path = socket_path();
    std::fs::write(&path, "precious").unwrap();
    assert_eq!(
        Server::bind(&path, Link::Roce).err().map(|error| error.kind()),
        Some(io::ErrorKind::AlreadyExists)
    );
    assert_eq!(std::fs::read(&path).unwrap(), b"precious");
    std::fs::remove_file(&path).unwrap();
    drop(Server::bind(&path, Link::Roce).unwrap());
    assert!(!path.exists());
}

#[test]
fn a_reply_spans_a_chain_of_blocks_and_depends_on_the_link() {
    for (link, is_ethernet) in [(Link::Roce, true), (Link::InfiniBand, false)] {
        let mut guest = Guest::boot(link);
        let page = guest.run(&Page::GENERAL.query());
        assert_eq!(
            (page.has(general::ROCE), page.get(general::DEVICE_FREQUENCY_KHZ)),
            (is_ethernet, 1_000_000)
        );
        assert_eq!(guest.status(&Page::ROCE.query()) == Status::OK, is_ethernet);
    }
}

#[test]
fn a_broken_slot_comes_back_with_the_reason() {
    let (mut guest, nop) = (Guest::boot(Link::Roce), Mailbox::new(Opcode::NOP));
    let mut delivery = |command, reply| guest.submit(nop.as_bytes(), command, reply)[63];
    assert_eq!(delivery((16, 0), (16, 0)), 0);
    assert_eq!(delivery((600, RAM_BYTES), (16, 0)), 5 << 1);
    assert_eq!(delivery((16, 0), (600, u64::MAX)), 4 << 1);
    assert_eq!(delivery((u32::MAX, 0), (16, 0)), 7 << 1);
    assert_eq!(delivery((16, 0), (0, 0)), 8 << 1);
    assert_eq!(guest.status(&Mailbox::new(Opcode::new(0xfff))), Status::BAD_OPCODE);
    let summary = guest.shut_down();
    assert_eq!((summary.commands, summary.refused), (3, 1));
}

#[test]
fn blueflame_copies_are_assembled_from_pieces_and_compared_with_the_ring() {
    let mut guest = Guest::boot(Link::InfiniBand);
    let queues = guest.queues();
    for (counter, half, piece) in [(0, 0x800, 8), (1, 0x900, 4)] {
        let wqe = guest.post_write(&queues, counter, 0x8000, &[counter as u8 + 1; 8]);
        guest.store_in_pieces(queues.uar, half, &wqe, piece);
        assert_eq!(guest.await_entry(queues.cq_ring, counter.into())[63] >> 4, 0);
        assert_eq!(guest.read(0x8000, 8), [counter as u8 + 1; 8]);
    }
    assert_eq!(guest.violations(), [""; 0]);

    let mut wqe = guest.post_write(&queues, 2, 0x8000, b"the ring");
    wqe[40] ^= 1;
    guest.store_in_pieces(queues.uar, 0x800, &wqe, 8);
    let found = guest.violations();
    assert!(names(&found) == ["blueflame-mismatch"] && found[0].ends_with("byte 40"), "{found:?}");

    // That a copy was cut short shows when the next begins.
    let wqe = guest.post_write(&queues, 3, 0x8000, b"too few.");
    guest.store_in_pieces(queues.uar, 0x900, &wqe[..24], 8);
    write_once(&mut guest, &queues, 4);
    let found = guest.violations();
    assert!(names(&found) == ["blueflame-mismatch"] && found[0].ends_with("byte 24"), "{found:?}");
    let summary = guest.shut_down();
    assert_eq!((summary.wqes, summary.blueflame_copies, summary.violations), (5, 4, 2));
}

#[test]
fn a_nop_completes_without_a_copy_too() {
    let mut guest = Guest::boot(Link::InfiniBand);
    let queues = guest.queues();
    let nop = guest.post(&queues, 0, wqe::Opcode::Nop, wqe::flag::COMPLETION, &[]);
    guest.store_in_pieces(queues.uar, 0x800, &nop[..8], 8);
    assert_eq!(guest.await_entry(queues.cq_ring, 0)[63], 0);
}

#[test]
fn doorbells_on_another_uar_are_named_and_dropped() {
    let mut guest = Guest::boot(Link::InfiniBand);
    let queues = guest.queues();
    let elsewhere = Queues { uar: guest.make(Mailbox::new(Opcode::ALLOC_UAR)), ..queues };
    write_once(&mut guest, &elsewhere, 0);
    arm(&mut guest, &elsewhere, 0, 0);
    guest.store_in_pieces(elsewhere.uar, 0x40, &(elsewhere.eq << 24).to_be_bytes(), 4);
    assert_eq!(names(&guest.violations()), ["wrong-uar"; 3]);
    assert!(!guest.has_entry(elsewhere.cq_ring, 0));
}

#[test]
fn a_transition_from_the_wrong_state_or_without_its_mtu_is_named() {
    let mut guest = Guest::boot(Link::InfiniBand);
    let number = guest.queues().qp;
    assert_eq!(guest.status(&about(Opcode::RTR2RTS_QP, number)), Status::BAD_QP_STATE);
    guest.make(about(Opcode::TO_RST_QP, number));
    guest.make(about(Opcode::RST2INIT_QP, number).with(layout::path::VHCA_PORT_NUM, 1u8));
    assert_eq!(
        guest.status(&about(Opcode::INIT2RTR_QP, number).with(qp::REMOTE_QPN, 7u8)),
        Status::BAD_PARAMETER
    );
    assert_eq!(names(&guest.violations()), ["illegal-transition", "missing-attribute"]);
    let context = guest.run(&about(Opcode::QUERY_QP, number));
    assert_eq!((context.get(qp::STATE), context.get(qp::REMOTE_QPN)), (1, number.into()));
}

#[test]
fn events_wait_for_room_and_interrupts_for_an_arm() {
    let mut guest = Guest::boot(Link::InfiniBand);
    let queues = guest.queues();
    for event in 0..5 {
        arm(&mut guest, &queues, event, event);
        write_once(&mut guest, &queues, event as u16);
        assert_eq!(guest.was_interrupted(Duration::ZERO), event == 0);
    }
    let first = guest.await_entry(queues.eq_ring, 0);
    assert_eq!((first[1], &first[56..60], first[63]), (0, &queues.cq.to_be_bytes()[..], 0));
    guest.store_in_pieces(queues.uar, 0x40, &(queues.eq << 24 | 4).to_be_bytes(), 4);
    assert_eq!(guest.read(queues.eq_ring + 63, 1), [1], "the fifth event begins the second lap");
    assert!(guest.was_interrupted(Duration::ZERO));

    arm(&mut guest, &queues, 4, 5);
    let summary = guest.shut_down();
    assert_eq!((summary.stale_arms, summary.violations), (1, 0));
}

#[test]
fn a_moderated_event_waits_for_its_period() {
    let mut guest = Guest::boot(Link::InfiniBand);
    let queues = guest.queues();
    let moderate =
        about(Opcode::MODIFY_CQ, queues.cq).with(modify_cq::MAX_COUNT, true).with(modify_cq::PERIOD, true);
    guest.make(moderate.with(cq::CQ_MAX_COUNT, 2u8).with(cq::CQ_PERIOD, 4000u16));
    arm(&mut guest, &queues, 0, 0);
    let start = Instant::now();
    write_once(&mut guest, &queues, 0);
    assert!(guest.was_interrupted(PATIENCE) && start.elapsed() >= Duration::from_micros(4000));

    // With the count reached, the event is there by the time the doorbell has been taken.
    arm(&mut guest, &queues, 1, 1);
    (1..3).for_each(|counter| write_once(&mut guest, &queues, counter));
    assert!(guest.has_entry(queues.eq_ring, 1));
}

#[test]
fn a_dc_target_is_drained_with_an_event_before_it_goes() {
    let mut guest = Guest::boot(Link::InfiniBand);
    let (queues, ring) = (guest.queues(), guest.page());
    let pool = Mailbox::new(Opcode::CREATE_RMP).with(wq::PD, queues.domain).with(wq::LOG_WQ_STRIDE, 5u8);
    let pool = guest.make(with_pages(pool, &[ring]));
    let target = Mailbox::new(Opcode::CREATE_DCT).with(dct::PD, queues.domain).with(dct::CQN, queues.cq);
    let target = guest.make(target.with(dct::SRQN_XRQN, pool).with(dct::PORT, 1u8).with(dct::MTU, 3u8));
    assert_eq!(guest.status(&about(Opcode::DESTROY_DCT, target)), Status::BAD_RESOURCE_STATE);
    assert_eq!(guest.status(&about(Opcode::DESTROY_RMP, pool)), Status::BAD_RESOURCE_STATE);
    guest.make(about(Opcode::DRAIN_DCT, target));
    let event = guest.await_entry(queues.eq_ring, 0);
    assert_eq!((event[1], &event[56..60]), (0x1c, &target.to_be_bytes()[..]));
    guest.make(about(Opcode::DESTROY_DCT, target));
    guest.make(about(Opcode::DESTROY_RMP, pool));
}

#[test]
fn pinned_memory_belongs_to_its_user_context_and_outlives_its_keys() {
    let mut guest = Guest::boot(Link::Roce);
    let domain = guest.make(Mailbox::new(Opcode::ALLOC_PD));
    let pin = Mailbox::new(Opcode::CREATE_UMEM).with(command::UID, 1u8).with(umem::NUM_OF_MTT, 2u8);
    assert_eq!(guest.status(&with_pages(pin.clone(), &[0x8000])), Status::BAD_INPUT_LENGTH);
    let memory = guest.make(with_pages(pin, &[0x8000, 0xa000]));
    let key = |uid: u8, len: u16| {
        let key = Mailbox::new(Opcode::CREATE_MKEY)
            .with(command::UID, uid)
            .with(mkey::PD, domain)
            .with(mkey::LEN, len);
        key.with(layout::create_mkey::UMEM_VALID, true)
            .with(mkey::ACCESS_MODE_1_0, 1u8)
            .with(mkey::UMEM_ID, memory)
    };
    assert_eq!(guest.status(&key(2, 8192)), Status::BAD_RESOURCE);
    assert_eq!(guest.status(&key(1, 8193)), Status::BAD_PARAMETER);
    assert_eq!(guest.status(&key(1, 8192).with(mkey::ACCESS_MODE_1_0, 0u8)), Status::BAD_PARAMETER);
    let key = guest.make(key(1, 8192));
    assert_eq!(guest.status(&about(Opcode::DESTROY_UMEM, memory)), Status::BAD_RESOURCE_STATE);
    guest.make(about(Opcode::DESTROY_MKEY, key));
    guest.make(about(Opcode::DESTROY_UMEM, memory));
}

#[test]
fn a_reset_forgets_every_object_but_not_the_guests_memory() {
    let mut guest = Guest::boot(Link::InfiniBand);
    let before = guest.queues();
    guest.client.reset().unwrap();
    assert_eq!(guest.status(&about(Opcode::QUERY_QP, before.qp)), Status::BAD_RESOURCE);
    let after = guest.queues();
    write_once(&mut guest, &after, 0);
    assert_eq!(guest.read(0x8000, 8), b"anything");
}

/// Each round spoils a few fields of a command that would succeed, and stores noise to a register.
#[test]
fn nonsense_from_the_guest_is_survived() {
    let mut state = 0x9e37_79b9_7f4a_7c15_u64;
    let mut random = move || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        state ^ state >> 29
    };
    let mut guest = Guest::boot(Link::InfiniBand);
    let (queues, page) = (guest.queues(), guest.page());
    let Queues { uar, domain, cq, eq, qp, .. } = queues;
    let new = Mailbox::new;
    let sound: [(Mailbox, &[Field]); 9] = [
        (new(Opcode::CREATE_CQ).with(cq::UAR_PAGE, uar).with(cq::C_EQN, eq), cq::ALL),
        (
            new(Opcode::CREATE_QP)
                .with(qp::PD, domain)
                .with(qp::UAR_PAGE, uar)
                .with(qp::CQN_SND, cq)
                .with(qp::CQN_RCV, cq),
            qp::ALL,
        ),
        (new(Opcode::CREATE_MKEY).with(mkey::PD, domain), mkey::ALL),
        (new(Opcode::CREATE_RMP).with(wq::PD, domain).with(wq::LOG_WQ_STRIDE, 5u8), wq::ALL),
        (new(Opcode::CREATE_SQ), wq::ALL),
        (new(Opcode::CREATE_EQ), layout::eq::ALL),
        (new(Opcode::CREATE_UMEM), umem::ALL),
        (about(Opcode::RTS2RTS_QP, qp), qp::ALL),
        (about(Opcode::MODIFY_CQ, cq), cq::ALL),
    ];
    for (command, fields) in sound.iter().cycle().take(1800) {
        let mut command = command.clone();
        for _ in 0..3 {
            let field = fields[random() as usize % fields.len()];
            command.set(field, [field.max(), 1, u128::from(random()) & field.max()][random() as usize % 3]);
        }
        guest.run(&with_pages(command, &[page]));
        let noise = [random(), random() & 0x000f_ff00_0000_003f | u64::from(qp) << 8][random() as usize % 2];
        guest.store(
            u64::from(uar) * 4096 + [0x20, 0x40, 0x800, 0x808, 0xffc][random() as usize % 5],
            &noise.to_be_bytes(),
        );
    }
    assert_eq!(guest.status(&new(Opcode::NOP)), Status::OK);
    let summary = guest.shut_down();
    assert!((100..1700).contains(&summary.refused), "the commands should both succeed and fail: {summary}");
}
