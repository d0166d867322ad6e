"""What threads do together: in a warp, a block, a cluster and a grid."""
