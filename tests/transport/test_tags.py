from tests.launching import run_script


def test_a_job_goes_on_when_it_has_used_all_of_mpis_tags(tmp_path):
    source = """
    import torch
    import gossip_mpi as gm
    from gossip_mpi._job.runtime import world

    gm.init(timeout=60)
    world().progress.last_tag = 19
    for _ in range(20):
        x = torch.nn.Parameter(torch.full([50_000], float(gm.rank())))
        # Each leaves a message behind that nobody waits for.
        opt = gm.optim.AdaptWithCombine(
            torch.optim.SGD([x]), topology="ring", broadcast_parameters=False, shared_memory=False
        )
        opt.step()
        assert x.unique().tolist() == [0.5]
        gm.barrier()
    assert world().next_tag > 15 * 20 < len(world().progress.comms) * 20
    """
    job = run_script(2, source, tmp_path)
    assert job.returncode == 0, job.stdout
