// `hello` waits for a client and prints its port. `hello PORT` sends it a greeting.
//
//     c++ hello.cpp -o hello $(pkg-config --cflags --libs memlane)
#include <memlane.h>

#include <iostream>
#include <memory>
#include <stdexcept>
#include <string>

namespace {

constexpr uint64_t TAG = 7;

void check(memlane_status_t status) {
    if (status < 0) throw std::runtime_error(memlane_last_error());
}

template <class T> using Owned = std::unique_ptr<T, memlane_status_t (*)(T *)>;

void greet(memlane_worker_t *worker, uint16_t port) {
    static const std::string text = "Hello from C++";
    memlane_endpoint_t server;
    memlane_request_t request;
    check(memlane_connect_to(worker, "127.0.0.1", port, nullptr, 10000000000, &server));
    check(memlane_send(worker, server, TAG, text.data(), text.size(), nullptr, &request));
    check(memlane_request_wait(worker, request, MEMLANE_FOREVER, nullptr));
}

void serve(memlane_worker_t *worker) {
    memlane_listener_t listener;
    uint16_t port;
    check(memlane_listen(worker, "127.0.0.1", 0, nullptr, &listener));
    check(memlane_listener_port(worker, listener, &port));
    std::cout << "Listening on port " << port << std::endl;

    char room[64];
    memlane_request_t request;
    memlane_completion_t message{};
    message.size = sizeof message;
    check(memlane_receive(worker, MEMLANE_ANY_SOURCE, TAG, MEMLANE_EXACT_TAG, room, sizeof room, nullptr, &request));
    check(memlane_request_wait(worker, request, MEMLANE_FOREVER, &message));
    std::cout << std::string(room, message.length) << '\n';
}

} // namespace

int main(int argc, char **argv) try {
    memlane_context_t *context;
    check(memlane_context_create(nullptr, &context));
    Owned<memlane_context_t> owned_context(context, memlane_context_destroy);
    memlane_worker_t *worker;
    check(memlane_worker_create(context, nullptr, &worker));
    Owned<memlane_worker_t> owned_worker(worker, memlane_worker_destroy);

    if (argc > 1) greet(worker, static_cast<uint16_t>(std::stoi(argv[1])));
    else serve(worker);
} catch (const std::exception &error) {
    std::cerr << "hello: " << error.what() << '\n';
    return 1;
}
