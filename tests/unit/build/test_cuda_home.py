from kiln.build.builders.cuda_home import cuda_links


def test_cuda_home_has_the_installers_layout():
    links = cuda_links(
        ["nvidia/cu13/lib/libcudart.so.13", "nvidia/cu13/bin/crt/link.stub", "lib/libother.so.1"]
    )
    assert links["lib64/libcudart.so"] == "libcudart.so.13"
    assert links["lib64/libcudart.so.13"].endswith("/site-packages/nvidia/cu13/lib/libcudart.so.13")
    assert links["bin/crt"].endswith("/nvidia/cu13/bin/crt")
    assert "lib64/libother.so.1" not in links


def test_libraries_outside_the_toolkits_folder_are_linked_too():
    links = cuda_links(["nvidia/nccl/lib/libnccl.so.2", "nvidia/nccl/lib/__init__.py"])
    assert links["lib64/libnccl.so.2"].endswith("/site-packages/nvidia/nccl/lib/libnccl.so.2")
    assert links["lib64/libnccl.so"] == "libnccl.so.2"
    assert "lib64/__init__.py" not in links
