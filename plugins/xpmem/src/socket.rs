//! Abstract Unix sockets between processes of one user. They carry the wireup and any messages.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};

use rustix::io::{Errno, Result};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

fn socket(name: u64) -> Result<(OwnedFd, SocketAddrUnix)> {
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)?;
    let name = format!("memlane-xpmem-{name:016x}");
    Ok((socket, SocketAddrUnix::new_abstract_name(name.as_bytes())?))
}

fn of_this_user(socket: OwnedFd) -> Result<OwnedFd> {
    let is_own = net::sockopt::socket_peercred(&socket)?.uid == rustix::process::geteuid();
    is_own.then_some(socket).ok_or(Errno::ACCESS)
}

pub fn listen(name: u64) -> Result<OwnedFd> {
    let (socket, address) = socket(name)?;
    net::bind(&socket, &address)?;
    net::listen(&socket, 4096).map(|()| socket)
}

pub fn connect(name: u64) -> Result<OwnedFd> {
    let (socket, address) = socket(name)?;
    net::connect(&socket, &address)?;
    of_this_user(socket)
}

pub fn accept(listener: &OwnedFd) -> Result<OwnedFd> {
    of_this_user(net::accept_with(listener, FLAGS)?)
}

pub fn send(socket: &OwnedFd, pieces: &[IoSlice<'_>], file: Option<&OwnedFd>) -> Result<()> {
    let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let (files, mut control) = (
        file.map(|file| [file.as_fd()]),
        SendAncillaryBuffer::new(&mut room),
    );
    files
        .as_ref()
        .map(|files| control.push(SendAncillaryMessage::ScmRights(files)));
    net::sendmsg(socket, pieces, &mut control, SendFlags::NOSIGNAL).map(drop)
}

/// A message's length, which is zero at the end, and the descriptor that came with it.
pub fn receive(socket: &OwnedFd, buffer: &mut [u8]) -> Result<(usize, Option<OwnedFd>)> {
    let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let (mut control, buffers) = (
        RecvAncillaryBuffer::new(&mut room),
        &mut [IoSliceMut::new(buffer)],
    );
    let length = net::recvmsg(socket, buffers, &mut control, RecvFlags::CMSG_CLOEXEC)?.bytes;
    let file = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    Ok((length, file))
}
