"""Special functions, quadrature and small linear algebra."""
