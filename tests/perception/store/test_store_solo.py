from opening import open_source

from gtpipe.perception.store import StoreSource, StoreWriter


def convert(kit, source, path, **options):
    """Store all of `source`, check that it comes back, and return the bytes written."""
    with StoreWriter(path, source.schema, **options) as writer:
        everything = source.read(range(len(source)), list(source.schema))
        schema = writer.commit([writer.write_shard(0, [everything], kit.serial_map)])
    assert set(source.schema) - set(schema) <= source.schema.provisional
    expected = kit.contents(source)
    assert kit.contents(StoreSource(path)) == {name: expected[name] for name in schema}
    return writer.bytes_written


def test_the_sample_comes_back_whole(kit, tmp_path, sample, layout):
    convert(kit, open_source(sample), tmp_path, layout=layout)


def test_unitys_frames_pack_to_less_than_half(kit, tmp_path, real_data):
    folder = real_data / "solo-groceries"
    source_size = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
    assert convert(kit, open_source(folder), tmp_path) <= 0.45 * source_size
