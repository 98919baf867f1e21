"""Checks of the in-place medium under real littlefs. test_media.py runs each on the unix port."""

import os
import sys

import vfs

from midge import Broker
from midge.errors import StoreError
from midge.store.blockmap import BlockMapper
from midge.store.directory import one_block_files
from midge.store.mount import open_medium
from tools.flash.littlefs import Board
from tools.flash.nor import Noise, NorFlash

BLOCKS = 40
USER_FILES = {"/main.py": b"import app\n", "/data.bin": bytes(range(256)) * 40}


def write_file(path, data):
    with open(path, "wb") as file:
        file.write(data)


def read_file(path):
    with open(path, "rb") as file:
        return file.read()


def add_user_files():
    for path, data in USER_FILES.items():
        write_file(path, data)


def assert_user_files_intact():
    for path, data in USER_FILES.items():
        assert read_file(path) == data, path


def start(size=4 * 4096, path="store"):
    medium = open_medium(path, size, lambda: None)
    medium.provide(medium.count)
    return medium


def use_every_segment(medium):
    for index in range(medium.count):
        medium.erase(index)
        medium.write(index, 250, memoryview(b"segment %d" % index))
    medium.sync()


def assert_files_show_the_writes(count):
    for index in range(count):
        expected = b"\xff" * 250 + b"segment %d" % index
        assert read_file(f"/store/{index:05d}.seg") == expected + b"\xff" * (4096 - len(expected))


def refusal(action):
    try:
        action()
    except (StoreError, OSError) as error:
        return str(error)
    raise AssertionError("not refused")


def writes_show_in_the_files_and_cost_no_erase(port):
    board = Board(port, BLOCKS)
    with board:
        add_user_files()
        medium = start()
        assert medium.wears
        use_every_segment(medium)
        erases = sum(board.flash.erases)
        for offset in range(300, 4000, 37):
            medium.write(0, offset, memoryview(b"x" * 37))
            medium.sync()
        assert sum(board.flash.erases) == erases
        use_every_segment(medium)
    with board:
        assert_files_show_the_writes(4)
        assert_user_files_intact()


def first_start_survives_every_cut(port):
    board = Board(port, BLOCKS)
    flash = board.flash
    images = []

    def cut(address, data):
        images.append(flash.torn(address, data, len(images)))

    with board:
        add_user_files()
        flash.watcher = cut
        start()
    assert len(images) > 64
    for image in images:
        board = Board(port, BLOCKS, image)
        with board:
            use_every_segment(start())
        with board:
            assert_files_show_the_writes(4)
            assert_user_files_intact()


def short_and_missing_files_are_never_mapped(port):
    board = Board(port, BLOCKS)
    with board:
        add_user_files()
        start(5 * 4096).close()
        write_file("/store/00000.seg", b"")
        write_file("/store/00001.seg", b"inline")
        write_file("/store/00002.seg", bytes(4095))
        os.remove("/store/00003.seg")
        before = board.flash.snapshot()
        medium = open_medium("store", 5 * 4096, lambda: None)
        assert medium.absent == [0, 1, 2, 3]
        for index in medium.absent:
            assert "outside" in refusal(lambda index=index: medium.erase(index))
        assert board.flash.snapshot() == before
        medium.provide(5)
        use_every_segment(medium)
    with board:
        assert_files_show_the_writes(5)
        assert_user_files_intact()


def the_directory_reads_as_littlefs_reads_it_after_any_cut(port):
    board, noise, images = Board(port, 120), Noise(1), []
    flash = board.flash

    def cut(address, data):
        if not noise.below(60):
            images.append(flash.torn(address, data, len(images)))

    with board:
        os.mkdir("/a")
        os.mkdir("/a/store")
        flash.watcher = cut
        for _ in range(300):
            path = "/a/store/%05d.seg" % noise.below(90)
            write_file(path, bytes(noise.choice((0, 9, 4095, 4096, 4096, 4096, 4097))))
            if not noise.below(4):
                os.remove(path)
    assert len(images) > 30
    for image in images:
        board = Board(port, 120, image)
        with board:
            mapper = BlockMapper(board.flash, "/a/store", int)
            view = mapper._mount()
            whole = [entry[0] for entry in os.ilistdir("/a/store") if entry[3] == 4096]
            proved = {name.encode(): mapper._block_of(view, "/a/store/" + name) for name in whole}
            assert dict(one_block_files(board.flash, "/a/store")) == proved


def rewritten_file_is_mapped_afresh(port):
    board = Board(port, BLOCKS)
    with board:
        old = start()
        old.close()
        for _ in range(BLOCKS):
            write_file("/store/00001.seg", b"\xff" * 4096)
        add_user_files()
        assert "outside" in refusal(lambda: old.erase(1))
        use_every_segment(start())
    with board:
        assert_files_show_the_writes(4)
        assert_user_files_intact()


def write_past_a_segment_is_refused(port):
    with Board(port, BLOCKS):
        medium = start()
        for index, offset in ((0, 4090), (0, -1), (-1, 0)):
            error = refusal(lambda i=index, at=offset: medium.write(i, at, memoryview(bytes(7))))
            assert "outside" in error


def default_size_takes_most_of_the_flash_and_stays(port):
    with Board(port, BLOCKS):
        count = start(None).count
        assert BLOCKS // 2 < count < BLOCKS - 8
        add_user_files()
        assert start(None).count == count


def default_size_leaves_room_for_a_second_copy_of_the_application(port):
    for blocks, application_blocks, least in (212, 0, 187), (352, 0, 315), (212, 20, 145):
        with Board(port, blocks):
            write_file("/midge.json", bytes(900))
            write_file("/app.mpy", bytes(application_blocks * 4000))
            count = start(None).count
            assert count >= least
            assert start(None).count == count
            write_file("/new.json", bytes(900))
            write_file("/new.mpy", bytes(max(8, application_blocks) * 4000))


def default_size_grows_into_freed_flash_through_any_cut(port):
    board, images = Board(port, 46), []
    with board:
        add_user_files()
        write_file("/code.mpy", bytes(8 * 4000))
        broker = Broker({"store": {"path": "store"}})
        for number in range(40):
            broker.publish(f"kept/{number}", b"%02d" % number * 100, retain=True)
        small = broker.node.store.size
        broker.close()
        os.remove("/code.mpy")

        def cut(address, data):  # At each erase, and at some of the programs.
            if data is None or flash.programs % (41 if port == "rp2" else 163) == 0:
                images.append(flash.torn(address, data, len(images)))

        flash = board.flash
        flash.watcher = cut
        Broker({"store": {"path": "store"}}).close()
    for image in images:
        with Board(port, 46, image):
            broker = Broker({"store": {"path": "store"}})
            assert broker.node.store.size >= small + 5 * 4096
            assert broker.node.store.retained.count == 40
            assert not broker.node.monitor.counters
            broker.close()
            assert_user_files_intact()


def default_size_is_what_the_heap_can_index_and_never_shrinks(port):
    with Board(port, BLOCKS):
        medium = open_medium("store", None, lambda: None, 20 * 160)
        medium.provide(medium.count)
        assert medium.count == 20
        assert open_medium("store", None, lambda: None, 16 * 160).count == 20


def default_size_on_a_large_flash_is_what_two_minutes_create(port):
    with Board(port, 3584):
        assert open_medium("store", None, lambda: None, 8 << 20).count == 640
        assert open_medium("store", 3000 * 4096, lambda: None, 85 << 10).count == 3000


def segment_that_does_not_fit_leaves_no_file(port):
    with Board(port, BLOCKS):
        medium = open_medium("store", None, lambda: None)
        assert refusal(lambda: medium.provide(BLOCKS))
        sizes = [entry[3] for entry in os.ilistdir("/store")]
        assert sizes == [4096] * medium.extent
        assert not medium.absent


def oversized_store_is_refused(port):
    with Board(port, BLOCKS):
        assert "has room for" in refusal(lambda: start(BLOCKS * 4096))
        assert os.listdir("/store") == []


def folder_on_another_filesystem_uses_files(port):
    board = Board(port, BLOCKS)
    card = NorFlash(64, 1)
    vfs.VfsLfs2.mkfs(card)
    with board:
        os.mkdir("/sd")
        start(path="/sd/store").close()  # Hidden once the card is mounted over it.
        vfs.mount(vfs.VfsLfs2(card), "/sd")
        before = board.flash.snapshot()
        medium = start(path="/sd/store")
        use_every_segment(medium)
        medium.close()
        vfs.umount("/sd")
        assert not medium.wears
        assert board.flash.snapshot() == before


def young_store_in_files_opens_on_a_full_disk(port):
    card = NorFlash(64, 1)
    vfs.VfsLfs2.mkfs(card)
    with Board(port, BLOCKS):
        vfs.mount(vfs.VfsLfs2(card), "/sd")
        broker = Broker({"store": {"path": "/sd/store"}})
        size = broker.node.store.size
        broker.close()
        refusal(lambda: [write_file(f"/sd/filler{number}", bytes(4096)) for number in range(64)])
        for number in range(3):  # littlefs needs some blocks to rewrite a file.
            os.remove(f"/sd/filler{number}")
        broker = Broker({"store": {"path": "/sd/store"}})
        assert broker.node.store.usable_bytes() < size == broker.node.store.size
        broker.close()
        vfs.umount("/sd")


def encrypted_partition_uses_files(port):
    board = Board(port, BLOCKS)
    board.flash.encrypted = True
    with board:
        assert start().wears == (port == "rp2")


def lowering_the_size_moves_the_contents_and_frees_the_flash(port):
    board = Board(port, 60)
    with board:
        add_user_files()
        broker = Broker({"store": {"path": "store", "size": 40 * 4096}})
        for number in range(60):
            broker.publish("kept", b"%02d" % number * 900, retain=True)
        broker.close()
        free = os.statvfs("/")[4]
        Broker({"store": {"path": "store", "size": 16 * 4096}}).close()
        assert os.statvfs("/")[4] >= free + 24
    with board:
        found = []
        broker = Broker({"store": {"path": "store", "size": 16 * 4096}})
        broker.subscribe("kept", lambda message: found.append(message.payload))
        while not broker.poll():
            pass
        assert found == [b"59" * 900]
        assert not broker.node.monitor.counters
        assert_user_files_intact()


def missing_segment_on_a_full_filesystem_does_not_stop_the_start(port):
    board = Board(port, BLOCKS)
    with board:
        settings = {"store": {"path": "store", "size": 20 * 4096}}
        Broker(settings).close()
        os.remove("/store/00007.seg")
        refusal(lambda: [write_file(f"/filler{number}", bytes(4096)) for number in range(BLOCKS)])
        assert open_medium("store", None, lambda: None).count == 20
        broker = Broker(settings)
        for number in range(100):
            broker.publish("kept", b"%02d" % number * 900, retain=True)
        assert broker.node.monitor.counters["store/failed"] == 1


globals()[sys.argv[1]](sys.argv[2])
