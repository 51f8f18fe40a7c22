from bwkernels.gemm.partition import partition


def seconds(spec, problem, device, sms):
    p = partition(spec, problem, sms)
    return -(-p.tiles // p.clusters) * (
        p.k_blocks * spec.tile[2] * (spec.cta_rows + 64) * (spec.tile[1] + 64)
    )
