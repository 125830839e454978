//! The one unreliable queue pair on which a transport is found. Whatever is lost here is repeated
//! by the dialer.

use std::collections::VecDeque;
use std::sync::Arc;

use memlane_plugin_api::Result;
use zerocopy::{FromBytes, IntoBytes};

use crate::buffers::{Buffers, Class};
use crate::handshake::Packet;
use crate::nic::{AddressHandle, Completions, Device, QueuePair};
use crate::sys::*;

const SENDS: u32 = 64;
const RECEIVES: u32 = 128;
/// The most completions that it can have outstanding.
pub const ENTRIES: usize = (SENDS + RECEIVES) as usize;
const SIZE: usize = 256;
/// Every received datagram starts with room for a global route header.
const ROUTE_HEADER: usize = 40;
const QUEUE_KEY: u32 = 0x4d65_6d6c;

pub struct Datagrams {
    pub pair: QueuePair,
    /// The receive buffers, then the send buffers.
    buffers: Buffers,
    /// The paths of the sends that have not completed, oldest first.
    sending: VecDeque<AddressHandle>,
    sent: u32,
    attributes: ibv_qp_attr,
    /// Counts restarts, to tell older completions apart.
    epoch: u32,
    pub broken: bool,
}

impl Datagrams {
    pub fn new(
        device: &Arc<Device>,
        completions: &Arc<Completions>,
        port_num: u8,
        pkey_index: u16,
    ) -> Result<Self> {
        let cap = ibv_qp_cap {
            max_send_wr: SENDS,
            max_recv_wr: RECEIVES,
            max_send_sge: 1,
            max_recv_sge: 1,
            max_inline_data: 0,
        };
        let mut datagrams = Self {
            pair: QueuePair::new(completions, None, cap)?,
            buffers: Buffers::new(device, SIZE, ENTRIES)?,
            sending: VecDeque::new(),
            sent: 0,
            attributes: ibv_qp_attr {
                port_num,
                pkey_index,
                qkey: QUEUE_KEY,
                ..ibv_qp_attr::ZERO
            },
            epoch: 0,
            broken: false,
        };
        datagrams.restart()?;
        Ok(datagrams)
    }

    /// A send that fails stops the queue pair. This revives it under the same number.
    pub fn restart(&mut self) -> Result<()> {
        self.epoch = (self.epoch + 1) & 0xffff;
        self.pair.modify(IBV_QPS_RESET, 0, &self.attributes)?;
        self.sending.clear();
        self.pair.modify(
            IBV_QPS_INIT,
            IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY,
            &self.attributes,
        )?;
        (0..RECEIVES).try_for_each(|index| self.post_receive(index))?;
        self.pair.modify(IBV_QPS_RTR, 0, &self.attributes)?;
        self.pair
            .modify(IBV_QPS_RTS, IBV_QP_SQ_PSN, &self.attributes)?;
        self.broken = false;
        Ok(())
    }

    fn identifier(&self, class: Class, index: u32) -> u64 {
        class.identifier(u64::from(self.epoch) << 32 | u64::from(index))
    }

    fn post_receive(&mut self, index: u32) -> Result<()> {
        let mut entry = self.buffers.entry(index, SIZE);
        let wr_id = self.identifier(Class::DatagramReceive, index);
        // SAFETY: the buffer is free, and outlives the queue pair.
        unsafe {
            self.pair.receive(&mut ibv_recv_wr {
                wr_id,
                sg_list: &mut entry,
                num_sge: 1,
                ..ibv_recv_wr::ZERO
            })
        }
    }

    /// False if there is no room just now.
    pub fn send(
        &mut self,
        device: &Arc<Device>,
        path: ibv_ah_attr,
        remote_qpn: u32,
        packet: &Packet,
    ) -> Result<bool> {
        if self.broken || self.sending.len() == SENDS as usize {
            return Ok(false);
        }
        let handle = device.address_handle(path)?;
        let index = RECEIVES + self.sent % SENDS;
        let mut entry = self.buffers.entry(index, size_of::<Packet>());
        let mut request = ibv_send_wr {
            wr_id: self.identifier(Class::DatagramSend, index),
            sg_list: &mut entry,
            num_sge: 1,
            opcode: IBV_WR_SEND,
            send_flags: IBV_SEND_SIGNALED,
            wr: Target {
                ud: Datagram {
                    ah: handle.raw(),
                    remote_qpn,
                    remote_qkey: QUEUE_KEY,
                },
            },
            ..ibv_send_wr::ZERO
        };
        // SAFETY: sends complete in order, so the buffer is free. It and the handle are kept until
        // this one completes.
        unsafe {
            self.buffers.bytes(index)[..size_of::<Packet>()].copy_from_slice(packet.as_bytes());
            self.broken = self.pair.send(&mut request).is_err();
        }
        self.sending.push_back(handle);
        self.sent = self.sent.wrapping_add(1);
        Ok(true)
    }

    pub fn is_sending(&self) -> bool {
        !self.broken && !self.sending.is_empty()
    }

    /// Takes one of its completions, and returns the packet if it brought one.
    pub fn complete(&mut self, completion: &ibv_wc) -> Option<Packet> {
        let (class, number) = Class::of(completion.wr_id);
        if number >> 32 != u64::from(self.epoch) {
            return None;
        }
        if completion.status != IBV_WC_SUCCESS {
            self.broken = true;
            return None;
        }
        if matches!(class, Class::DatagramSend) {
            self.sending.pop_front();
            return None;
        }
        // SAFETY: the completion has returned the buffer.
        let bytes = unsafe { self.buffers.bytes(number as u32) }
            .get(ROUTE_HEADER..completion.byte_len as usize);
        let packet = bytes.and_then(|bytes| Packet::read_from_bytes(bytes).ok());
        self.broken |= self.post_receive(number as u32).is_err();
        packet
    }
}
